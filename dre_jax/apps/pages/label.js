// The labelling page. Users' text only ever goes into text nodes.
const token = new URLSearchParams(location.search).get("token");
const address = (path, query = {}) => `${path}?${new URLSearchParams({ ...query, token })}`;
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

// A second press or click within this time of a new photo was meant for the one before.
const GLANCE_MS = 350;

let state, items = [], view = "label", several = false, marked = new Set(), markedFor;
let keys = {}, busy = false, drawn = "", shownIds = "", seenAt = new Map();
let shelf = {}, shelfSize = 0, opened; // What Browse lists, and the photo that it has reopened.

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function call(path, body, query) {
  const options = body && { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(address(path, query), { ...options, signal: AbortSignal.timeout(30000) }).catch(() => {
    throw new Error("The server does not answer.");
  });
  const answer = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(answer.error ?? "The server could not read that.");
  return answer;
}

// It stays until it is closed, or the next decision is saved.
function warn(error) {
  if ($("toast").hidden) Object.assign($("toast"), { textContent: error.message, hidden: false });
}

function saved(what, ...request) {
  return act(async () => {
    $("toast").hidden = true;
    await call(...request).catch((error) => {
      throw new Error(`Not saved: ${what}. ${error.message}`);
    });
    opened = undefined;
  });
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
  if (view === "bulk") return [fresh, reloadsGrid ? await call("sure") : items];
  const { count, photos } = await call("browse", undefined, shelf);
  shelfSize = count;
  return [fresh, photos];
}

function show(fresh, own) {
  [state, items] = [fresh, own];
  several ||= state.has_several;
  drawSide();
  const { running, has_audit } = state.task;
  const now = JSON.stringify([view, items, shelf, opened, state.undo, state.classes, running, has_audit, state.ready < state.photos]);
  if (now !== drawn) draw();
  drawn = now;
}

const current = () => (view === "browse" ? opened : items[0]);
const isSeen = (item) => performance.now() - (seenAt.get(item.id) ?? Infinity) > GLANCE_MS;
const start = (name) => act(() => call(`start/${name}`, {}));
const undo = () => state.undo && saved("undoing the last decision", `undo/${state.undo}`, {});

function decide(photos, action, labels = []) {
  const seen = photos.filter(isSeen);
  if (!seen.length) return;
  const answers = seen.map(({ id, version, issue }) => ({ id, version, issue, action, labels }));
  const which = seen.length > 1 ? `${seen.length} photos` : seen[0].name;
  return saved(labels.length ? `${which} as ${listed(labels)}` : `${action} ${which}`, "decide", answers);
}

const decideOne = (action, labels) => decide([current()], action, labels);

const known = (typed) => state.classes.find(({ name, count }) => count && name.toLowerCase() === typed.toLowerCase());
const spelt = (typed) => known(typed)?.name ?? typed;

function choose(name) {
  if (!several) return decideOne("label", [name]);
  if (!marked.delete(name)) marked.add(name);
  draw();
}

// Unlike a decision, a change of view waits for its turn.
async function go(toView, toShelf = shelf) {
  while (busy) await new Promise((resume) => setTimeout(resume, 20));
  await act(async () => ([view, shelf, opened] = [toView, toShelf, undefined]));
}

const browse = (wanted) => go("browse", wanted);

// A photo counts as seen once it has loaded, and half of it has been on the screen.
const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    const id = Number(target.dataset.id);
    if (isIntersecting && !seenAt.has(id)) seenAt.set(id, performance.now());
  }
}, { threshold: 0.5 });

function photo(item, size, properties = {}) {
  const image = element("img", { src: address(`photo/${item.id}/${size}`), alt: item.name, ...properties });
  image.dataset.id = item.id;
  image.onload = image.onerror = () => watcher.observe(image);
  return image;
}

function button(key, text, onclick, className = "") {
  if (key) keys[{ "⌫": "Backspace", "→": "ArrowRight", Space: " ", Del: "Delete" }[key] ?? key] = onclick;
  return element("button", { className, onclick }, ...(key ? [element("kbd", {}, key)] : []), text);
}

function figure(item, caption) {
  const image = photo(item, "medium", { onclick: () => enlarge(item) });
  return element("figure", {}, image, element("figcaption", { className: "soft" }, caption));
}

function enlarge(item) {
  $("large").firstChild.src = address(`photo/${item.id}/large`);
  $("large").showModal();
}

function draw() {
  keys = {};
  const ids = JSON.stringify([view, view === "bulk" ? items[0]?.guess : current()?.id]);
  if (ids !== shownIds) seenAt = new Map();
  shownIds = ids;
  watcher.disconnect();
  for (const tab of document.querySelectorAll("[data-view]")) tab.ariaSelected = tab.dataset.view === view;
  for (const id of ["stage", "grid", "actions", "classes"]) $(id).replaceChildren();
  $("stage").hidden = $("adding").hidden = view === "bulk" || !current();
  $("renaming").hidden = view !== "browse" || !shelf.name || Boolean(opened);
  $("known").replaceChildren(...state.classes.filter((each) => each.count).map(({ name }) => element("option", { value: name })));
  $("prompt").textContent = { label: drawLabel, bulk: drawBulk, browse: drawBrowse, review: drawReview }[view]();
  $("actions").append(Object.assign(button("⌫", "Undo", undo), { disabled: !state.undo }));
}

// A class keeps its place in the server's list, and so its key, even while it has no photo.
function drawClasses(item, start) {
  if (markedFor !== `${view} ${item.id}`) [marked, markedFor] = [new Set(start), `${view} ${item.id}`];
  const fresh = [...marked].filter((name) => !state.classes.some((each) => each.name === name));
  [...state.classes, ...fresh.map((name) => ({ name, count: 0 }))].forEach(({ name, count }, at) => {
    if (!count && !marked.has(name)) return;
    const made = button(at < 10 ? String((at + 1) % 10) : "", `${name} · ${count}`, () => choose(name));
    $("classes").append(Object.assign(made, { ariaPressed: several ? marked.has(name) : null }));
  });
  $("several").ariaPressed = several;
  $("actions").append(button("Space", "Large", () => enlarge(item), "wide-only"));
  keys["+"] = $("several").onclick;
}

function drawLabel() {
  const [item, next] = items;
  if (!item && state.skipped) $("actions").append(button("Enter", `See the ${state.skipped} skipped`, () => browse({ decided: "skipped" }), "main"));
  if (!item) return state.ready < state.photos ? "Looking at the first photos…" : "No new photo is left.";
  $("stage").append(figure(item, item.name));
  if (next) new Image().src = address(`photo/${next.id}/medium`);
  $("actions").append(button("→", "Skip", () => decideOne("skip")));
  drawClasses(item, item.guess);
  const answer = several ? [...marked] : item.guess;
  if (answer) $("actions").prepend(button("Enter", several ? `Save: ${listed(answer)}` : `Yes, ${answer[0]}`, () => decideOne("label", answer), "main"));
  if (!item.guess) return state.labelled ? "Choose its class, or type a new one." : "What is this? Type its class.";
  return `Its guess is ${listed(item.guess)}, at ${percent(item.confidence)}.`;
}

function drawGrid(onclick) {
  $("grid").append(...items.map((item) => element("button", { title: item.name, onclick: () => onclick(item) }, photo(item, "small"))));
}

function drawBulk() {
  if (!items.length) return "It is not sure of any photo yet. Label more of them one by one.";
  const { guess } = items[0];
  drawGrid((item) => act(async () => {
    await call("decide", [{ id: item.id, version: item.version, action: "reject" }]).catch((error) => {
      throw new Error(`Not saved: reject ${item.name}. ${error.message}`);
    });
    items = items.map((each) => (each === item ? { ...item, isRejected: true } : each));
  }, false));
  items.forEach((item, at) => ($("grid").children[at].disabled = Boolean(item.isRejected)));
  const kept = items.filter((item) => !item.isRejected);
  const accept = async () => {
    if (kept.some(isSeen)) await decide(kept, "accept", guess);
    else if (!kept.length) await act(async () => {});
  };
  $("actions").append(button("Enter", `Accept as ${listed(guess)}`, accept, "main"));
  return `It is sure that these are ${listed(guess)}. Tap any that is not, and it will be asked for singly.`;
}

function drawBrowse() {
  if (opened) {
    $("stage").append(figure(opened, opened.name));
    if (several) $("actions").append(button("Enter", "Save", () => decideOne("label", [...marked]), "main"));
    $("actions").append(button("Escape", "Back", () => browse(shelf)), button("Del", "Drop", () => decideOne("drop")));
    drawClasses(opened, opened.labels);
    return opened.labels.length ? `It is labelled ${listed(opened.labels)}. Choose another class?` : "Choose its class, or type a new one.";
  }
  const shelves = [
    ...state.classes.map(({ name, count }) => [{ name }, name, count]),
    ...["skipped", "dropped"].map((decided) => [{ decided }, `(${decided})`, state[decided]]),
  ];
  for (const [wanted, title, count] of shelves.filter((each) => each[2])) {
    const isOpen = wanted.name === shelf.name && wanted.decided === shelf.decided;
    $("classes").append(Object.assign(button("", `${title} · ${count}`, () => browse(wanted)), { ariaPressed: isOpen }));
  }
  if (!shelf.name && !shelf.decided) return "Choose a class to see its photos, or to rename it.";
  drawGrid((item) => act(async () => (opened = item)));
  const first = shelf.start ?? 0, end = first + items.length;
  if (first) $("actions").append(button("", "First", () => browse({ ...shelf, start: 0 })));
  if (end < shelfSize) $("actions").append(button("→", "Next", () => browse({ ...shelf, start: end })));
  return items.length ? `Photos ${first + 1} to ${end} of ${shelfSize}, the latest first. Tap one to change it.` : "None is left here.";
}

function drawReview() {
  const [item] = items;
  if (!item) {
    if (state.task.running === "audit") return "Checking the labels…";
    $("actions").append(button("Enter", "Check the labels", () => start("audit"), "main"));
    return state.task.has_audit ? "Nothing is left to review. It can miss some wrong labels." : "Look for copies, blank pictures and doubtful labels.";
  }
  for (const each of [item, item.twin].filter(Boolean)) $("stage").append(figure(each, `${each.name}: ${listed(each.labels)}`));
  $("actions").append(button("→", `Keep as ${listed(item.labels)}`, () => decideOne("keep"), "main"), button("Del", "Drop", () => decideOne("drop")));
  drawClasses(item, item.labels);
  if (several) $("actions").append(button("Enter", `Save: ${listed([...marked])}`, () => decideOne("label", [...marked])));
  return `${ISSUES[item.issue](item)} Keep it, drop it, or choose its class. ${items.length} left.`;
}

function drawSide() {
  const { quality, task } = state;
  $("count").textContent = `${state.labelled.toLocaleString()} of ${state.photos.toLocaleString()}`;
  $("looked").textContent = [
    state.accepted && `${state.accepted.toLocaleString()} were accepted in bulk.`,
    state.skipped && `${state.skipped.toLocaleString()} skipped, which Browse lists.`,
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
  $("train").disabled = Boolean(task.running) || state.classes.filter((each) => each.count).length < 2;
  $("lacking").textContent = state.labels_to_compare ? `To compare a run with the last one, it needs about ${state.labels_to_compare} more labels.` : "";
  $("progress").hidden = !task.running;
  if (task.share) $("progress").value = task.share; else $("progress").removeAttribute("value");
  const lines = task.running ? [task.running === "train" ? "Training…" : "Checking the labels…"] : task.error ? [task.error] : task.verdict;
  $("task").replaceChildren(...lines.map((line) => element("p", { className: task.error ? "warning" : "" }, line)));
  Object.assign($("report"), { hidden: !task.run, href: address("run/report.html") });
  Object.assign($("comparison"), { hidden: !task.has_comparison, href: address("run/comparison.html") });
}

for (const tab of document.querySelectorAll("[data-view]")) tab.onclick = () => { tab.blur(); go(tab.dataset.view); };
$("train").onclick = () => { $("train").blur(); start("train"); };
$("large").onclick = () => $("large").close();
$("several").onclick = () => { several = state.has_several || !several; $("several").blur(); draw(); };
$("adding").onsubmit = (event) => {
  event.preventDefault();
  const typed = $("new-class").value.trim();
  if (!typed || !(several || isSeen(current()))) return;
  $("new-class").value = "";
  $("new-class").blur();
  choose(spelt(typed));
};
$("renaming").onsubmit = async (event) => {
  event.preventDefault();
  const old = shelf.name, typed = $("new-name").value.trim(), isMerge = typed && spelt(typed) !== old && known(typed);
  const name = isMerge ? spelt(typed) : typed;
  if (!typed || (isMerge && !confirm(`Merge ${old} into ${name}?`))) return;
  await saved(`renaming ${old} to ${name}`, "rename", {}, { old, new: name });
  $("new-name").value = "";
  if ($("toast").hidden) browse({ name });
};
$("toast").onclick = () => ($("toast").hidden = true);
// No letter is a shortcut: each goes into the field, as do digits that are no class's key.
document.onkeydown = (event) => {
  const { key } = event, control = event.target.closest("input, button, a");
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if ($("large").open) return void (key === " " && $("large").close());
  if (control?.tagName === "INPUT") return void (key === "Escape" && control.blur());
  if (control?.matches(":focus-visible") && ["Enter", " "].includes(key)) return;
  if (!keys[key]) return void (key.length === 1 && $($("renaming").hidden ? "new-class" : "new-name").focus());
  event.preventDefault();
  if (!event.repeat) keys[key]();
};

await act(async () => {});
// Another tab, a spreadsheet, the network's pass and a running job all change things meanwhile.
setInterval(async () => {
  if (busy) return;
  const [before, loaded] = [state, await load(!items.length).catch(warn)];
  if (loaded && !busy && state === before) show(...loaded);
}, 1500);
