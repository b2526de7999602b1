// The labelling page. Users' text only ever goes into text nodes.
const token = new URLSearchParams(location.search).get("token");
const address = (path) => `${path}?token=${encodeURIComponent(token)}`;
const $ = (id) => document.getElementById(id);
const percent = (share) => `${Math.round(100 * share)}%`;
const listed = (labels) => labels.join(" + ") || "no label";
const ISSUES = {
  conflicting_labels: () => "This picture is there twice, under two labels.",
  duplicate: () => "This is an exact copy of the picture on the right.",
  near_duplicate: () => "This is nearly the same as the picture on the right.",
  blank: () => "This picture shows nothing.",
  suspect_label: (item) => `The model would rather say ${item.other}.`,
  outlier: () => "This picture is unlike the others.",
};

let state, items = [], view = "label", several = false, marked = new Set(), markedFor;
let leftOut = new Set(), keys = {}, busy = false, drawn = "", toastTimer;
const undos = [], classOrder = [];

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function call(path, body) {
  const options = body && { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(address(path), options).catch(() => {
    throw new Error("The server has stopped. Your decisions so far are saved.");
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error ?? "The server could not read that.");
  return answer;
}

function warn(error) {
  Object.assign($("toast"), { textContent: error.message, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("toast").hidden = true), 6000);
}

// A key that comes while one is handled is dropped: it was not meant for a photo not yet seen.
async function act(work, reloadsGrid = true) {
  if (busy) return;
  busy = true;
  document.body.ariaBusy = "true";
  await work().catch(warn);
  await refresh(reloadsGrid).catch(warn);
  busy = false;
  document.body.ariaBusy = "false";
}

async function refresh(reloadsGrid) {
  const [fresh, own] = await load(reloadsGrid);
  show(fresh, own);
}

async function load(reloadsGrid) {
  const fresh = await call("state");
  if (view === "label") return [fresh, fresh.queue];
  if (view === "review") return [fresh, await call("findings")];
  return [fresh, reloadsGrid ? await call("sure") : items];
}

function show(fresh, own) {
  [state, items] = [fresh, own];
  several ||= state.has_several;
  // A class keeps its key as others are added.
  classOrder.push(...state.classes.map((each) => each.name).filter((name) => !classOrder.includes(name)));
  drawSide();
  const { running, has_audit } = state.task;
  const now = JSON.stringify([view, items, state.classes, running, has_audit, state.ready < state.photos]);
  if (now !== drawn) draw();
  drawn = now;
}

const decide = (decisions) => act(async () => undos.push((await call("decide", decisions)).undo));
const decideOne = (action, labels = []) => decide([{ id: items[0].id, action, labels, issue: items[0].issue ?? "" }]);
const undo = () => act(async () => undos.length && call(`undo/${undos.pop()}`, {}));
const start = (name) => act(() => call(`start/${name}`, {}));

function choose(name) {
  if (!several) return decideOne("label", [name]);
  if (!classOrder.includes(name)) classOrder.push(name);
  if (!marked.delete(name)) marked.add(name);
  draw();
}

function button(key, text, onclick, className = "") {
  if (key) keys[key.toLowerCase()] = onclick;
  return element("button", { className, onclick }, ...(key ? [element("kbd", {}, key)] : []), text);
}

function figure(item, caption) {
  const image = element("img", { src: address(`photo/${item.id}/medium`), alt: item.name, onclick: () => enlarge(item) });
  return element("figure", {}, image, element("figcaption", { className: "soft" }, caption));
}

function enlarge(item) {
  $("large").firstChild.src = address(`photo/${item.id}/large`);
  $("large").showModal();
}

function draw() {
  keys = {};
  for (const tab of document.querySelectorAll("[data-view]")) tab.ariaSelected = tab.dataset.view === view;
  for (const id of ["stage", "grid", "actions", "classes"]) $(id).replaceChildren();
  $("stage").hidden = $("adding").hidden = view === "bulk" || !items.length;
  $("prompt").textContent = { label: drawLabel, bulk: drawBulk, review: drawReview }[view]();
  $("actions").append(Object.assign(button("U", "Undo", undo), { disabled: !undos.length }));
}

function drawClasses(item, start) {
  if (markedFor !== `${view} ${item.id}`) [marked, markedFor] = [new Set(start), `${view} ${item.id}`];
  const counts = new Map(state.classes.map((each) => [each.name, each.count]));
  const names = classOrder.filter((name) => counts.has(name) || marked.has(name));
  $("classes").append(...names.map((name, at) => {
    const made = button(at < 10 ? String((at + 1) % 10) : "", `${name} · ${counts.get(name) ?? 0}`, () => choose(name));
    return Object.assign(made, { ariaPressed: several ? marked.has(name) : null });
  }));
  $("known").replaceChildren(...names.map((value) => element("option", { value })));
  $("several").ariaPressed = several;
  $("actions").append(button("L", "Large", () => enlarge(item)));
  Object.assign(keys, { n: () => $("new-class").focus(), m: $("several").onclick });
}

function drawLabel() {
  const [item, next] = items;
  if (!item) return state.ready < state.photos ? "Looking at the first photos…" : "Every photo is decided.";
  $("stage").append(figure(item, item.name));
  if (next) new Image().src = address(`photo/${next.id}/medium`);
  $("actions").append(button("S", "Skip", () => decideOne("skip")));
  drawClasses(item, item.guess);
  const answer = several ? [...marked] : item.guess;
  if (answer) $("actions").prepend(button("Enter", several ? `Save: ${listed(answer)}` : `Yes, ${answer[0]}`, () => decideOne("label", answer), "main"));
  if (!item.guess) return state.classes.length ? "What is this? Choose its class, or type a new one." : "What is this? Type its class below.";
  return `Its guess is ${listed(item.guess)}, at ${percent(item.confidence)}.`;
}

function drawBulk() {
  if (!items.length) return "It is not sure of any photo yet. Label more of them one by one.";
  const kept = items.filter((item) => !leftOut.has(item.id));
  $("grid").append(...items.map((item) => {
    const toggle = () => { if (!leftOut.delete(item.id)) leftOut.add(item.id); draw(); };
    const image = element("img", { src: address(`photo/${item.id}/small`), alt: item.name });
    return element("button", { ariaPressed: !leftOut.has(item.id), title: item.name, onclick: toggle }, image);
  }));
  const accept = () => decide(items.map((item) => ({ id: item.id, action: leftOut.has(item.id) ? "reject" : "accept", labels: item.guess })));
  $("actions").append(button("Enter", `Accept ${kept.length} as ${listed(items[0].guess)}`, accept, "main"));
  return `It is sure that these are ${listed(items[0].guess)}. Tap any that is not, and it will be asked for singly.`;
}

function drawReview() {
  const [item] = items;
  if (!item) {
    if (state.task.running === "audit") return "Checking the labels…";
    $("actions").append(button("Enter", "Check the labels", () => start("audit"), "main"));
    return state.task.has_audit ? "Nothing is left to review." : "Look for copies, blank pictures and doubtful labels.";
  }
  for (const each of [item, item.twin].filter(Boolean)) $("stage").append(figure(each, `${each.name}: ${listed(each.labels)}`));
  $("actions").append(button("K", `Keep as ${listed(item.labels)}`, () => decideOne("keep"), "main"), button("D", "Drop", () => decideOne("drop")));
  drawClasses(item, item.labels);
  if (several) $("actions").append(button("Enter", `Save: ${listed([...marked])}`, () => decideOne("label", [...marked])));
  return `${ISSUES[item.issue](item)} Keep it, drop it, or choose its class. ${items.length} left.`;
}

function drawSide() {
  const { quality, task } = state;
  $("count").textContent = `${state.labelled.toLocaleString()} of ${state.photos.toLocaleString()}`;
  $("looked").textContent = [
    state.accepted && `${state.accepted.toLocaleString()} were accepted in bulk.`,
    state.ready < state.photos && `It has looked at ${state.ready.toLocaleString()} so far.`,
    state.unreadable && `${state.unreadable} cannot be read.`,
    ...state.failed,
  ].filter(Boolean).join(" ");
  $("table").textContent = `Saved in ${state.table}`;
  $("accuracy").textContent = quality ? `${quality.interval.map(percent).join(" to ")} right` : "Not known yet";
  $("quality").textContent = quality
    ? `A quick model is right on ${percent(quality.accuracy)} of ${quality.photos.toLocaleString()} photos that it did not pick, and on ${percent(quality.with_half)} with half of the labels.`
    : "After the first twenty, some photos are drawn at random. Those will tell.";
  $("more").textContent = { yes: "More labels still help.", no: "More labels hardly help now.", unclear: "Too early to tell if more labels help." }[quality?.more_help] ?? "";
  $("train").disabled = Boolean(task.running) || state.classes.length < 2;
  $("progress").hidden = !task.running;
  if (task.share) $("progress").value = task.share; else $("progress").removeAttribute("value");
  const lines = task.running ? [task.line] : task.error ? [task.error] : task.verdict;
  $("task").replaceChildren(...lines.map((line) => element("p", { className: task.error ? "warning" : "" }, line)));
  Object.assign($("report"), { hidden: !task.run, href: address("run/report.html") });
  Object.assign($("comparison"), { hidden: !task.has_comparison, href: address("run/comparison.html") });
}

for (const tab of document.querySelectorAll("[data-view]")) tab.onclick = () => { tab.blur(); act(async () => { view = tab.dataset.view; }); };
$("train").onclick = () => { $("train").blur(); start("train"); };
$("large").onclick = () => $("large").close();
$("several").onclick = () => { several = state.has_several || !several; $("several").blur(); draw(); };
$("adding").onsubmit = (event) => {
  event.preventDefault();
  const typed = $("new-class").value.trim();
  $("new-class").value = "";
  $("new-class").blur();
  if (typed) choose(classOrder.find((name) => name.toLowerCase() === typed.toLowerCase()) ?? typed);
};
document.onkeydown = (event) => {
  const key = event.key.toLowerCase(), control = event.target.closest("input, button, a");
  if (event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
  if ($("large").open) return void (key === "l" && $("large").close());
  if (control?.tagName === "INPUT") return void (key === "escape" && control.blur());
  if (!keys[key] || (control && key === "enter")) return;
  event.preventDefault();
  keys[key]();
};

await act(async () => {});
// Another tab, a spreadsheet, the network's pass and a running job all change things meanwhile.
setInterval(async () => {
  if (busy) return;
  const [before, loaded] = [state, await load(!items.length).catch(warn)];
  if (loaded && !busy && state === before) show(...loaded);
}, 1500);
