// The page of both the service and the static site. backend.js is what differs.
import * as backend from "./backend.js";
import { csvOf, fieldOf } from "./table.js";

const $ = (id) => document.getElementById(id);
const MOST_NAMED = 12, PAGE = 30;
const FIRM = 0.8; // Without a rule on risk, a lower confidence is shown as unsure.
const IMAGE = /\.(jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|avif|p[pgbn]m|jp2|hei[cf]|hif)$/i;
const KEPT = `answers ${location.pathname}`;

// Each photo has a name, and a file unless the page was reloaded; then an answer or an error.
let model, photos = [], shown = PAGE, chosen, working = false, isSaved = true;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// Never 100%, which no model can promise.
const percent = (share) => (share > 0.995 ? "over 99%" : `${Math.round(100 * share)}%`);

function isUnsure(answer, target) {
  const own = (field) => fieldOf(model, answer, target, field);
  return own("unsure") ?? (!own("likeliest") && own("confidence") < FIRM);
}

// Those to look at first have the lower rank.
function standing({ answer, error }) {
  if (error) return { rank: 0, kinds: ["(failed)"] };
  if (answer.unknown) return { rank: 1, kinds: ["(unknown)"] };
  const each = (field) => model.targets.map((target) => fieldOf(model, answer, target, field));
  const least = Math.min(...each("confidence"));
  if (model.targets.some((target) => isUnsure(answer, target))) return { rank: 2 + least, kinds: ["(unsure)"] };
  const kinds = each("label").map((label, at) => (model.targets.length > 1 ? `${model.targets[at].name}: ${label}` : label));
  return { rank: (each("flagged").some(Boolean) ? 4 : 6) + least, kinds };
}

function described(answer) {
  const several = model.targets.length > 1, warnings = [], lines = [];
  if (answer.unknown) warnings.push("Unknown: this is unlike the photos that the model learnt from. Do not trust the answer.");
  for (const target of model.targets) {
    const own = (field) => fieldOf(model, answer, target, field);
    const name = several ? `${target.name}: ` : "";
    if (own("flagged")) warnings.push(`Flagged: look at this one.${answer.unknown ? "" : ` It may be ${several && target.kind === "label" ? target.name : name + target.catches.join(" or ")}.`}`);
    if (isUnsure(answer, target) && !answer.unknown) warnings.push(`Unsure: a person should decide ${several ? target.name : "this one"}.`);
    const label = element(several ? "strong" : "div", several || answer.unknown || isUnsure(answer, target) ? "label" : "label big", name + own("label"));
    const isDecided = own("likeliest") && own("likeliest") !== own("label");
    const sureness = answer.unknown ? " is its guess" : ` ${percent(own("confidence"))} ${isDecided ? "likely, which the rule acts on" : "sure"}`;
    lines.push(element("div", "", label, sureness));
    const others = Object.entries(own("probs")).filter(([other, p]) => other !== own("label") && p >= 0.05).sort((a, b) => b[1] - a[1]);
    if (!several && others.length && !answer.unknown) lines.push(element("p", "soft", `Or ${others.slice(0, 3).map(([other, p]) => `${other} (${percent(p)})`).join(", ")}`));
  }
  return [...[...new Set(warnings)].map((text) => element("p", "warning", text)), ...lines];
}

function card(photo) {
  if (photo.card) return photo.card;
  const image = Object.assign(element("img", ""), { alt: "", loading: "lazy", hidden: !photo.file });
  if (photo.file) image.src = URL.createObjectURL(photo.file);
  image.onerror = () => (image.style.visibility = "hidden");
  image.onclick = () => { $("large").firstChild.src = image.src; $("large").showModal(); };
  const said = element("div", "said", ...(photo.error ? [element("p", "warning", photo.error)] : described(photo.answer)));
  return (photo.card = element("article", "card answer", element("div", "", image), element("div", "", said, element("p", "soft", photo.name))));
}

function draw() {
  const done = photos.filter((photo) => photo.standing), counts = new Map();
  done.sort((a, b) => a.standing.rank - b.standing.rank);
  for (const kind of done.flatMap((photo) => photo.standing.kinds)) counts.set(kind, (counts.get(kind) ?? 0) + 1);
  if (!counts.has(chosen)) chosen = undefined;
  $("summary").hidden = !photos.length;
  $("done").textContent = `${done.length.toLocaleString()} of ${photos.length.toLocaleString()} done. Those to look at come first.`;
  Object.assign($("progress"), { value: done.length, max: photos.length || 1, hidden: done.length === photos.length });
  $("retry").hidden = !photos.some((photo) => photo.error && photo.file);
  $("counts").replaceChildren(...[...counts].map(([kind, count]) => Object.assign(element("button", "", `${kind} · ${count.toLocaleString()}`), {
    ariaPressed: kind === chosen,
    onclick: () => { [chosen, shown] = [kind === chosen ? undefined : kind, PAGE]; draw(); },
  })));
  const listed = done.filter((photo) => !chosen || photo.standing.kinds.includes(chosen));
  $("answers").replaceChildren(...listed.slice(0, shown).map(card));
  Object.assign($("more"), { hidden: listed.length <= shown, textContent: `Show more of the other ${(listed.length - shown).toLocaleString()}` });
}

// For a reload of this tab. If they do not fit, leaving the page asks first.
function keep() {
  const rows = photos.map(({ name, answer, error }) => ({ name, answer, error: answer ? undefined : error ?? "It had no answer yet. Add it again." }));
  try {
    sessionStorage.setItem(KEPT, JSON.stringify({ model, rows }));
    return true;
  } catch {
    return false;
  }
}

async function work() {
  if (working) return;
  working = true;
  let drawn = 0, photo;
  while ((photo = photos.find((each) => !each.standing))) {
    try {
      photo.answer = await backend.predict(photo.file);
    } catch (error) {
      // If nothing answers, the others would each wait as long.
      for (const each of error.isGeneral ? photos.filter((other) => !other.standing) : [photo]) {
        each.standing = standing(Object.assign(each, { error: error.message }));
      }
    }
    photo.standing = standing(photo);
    isSaved = false;
    if (performance.now() - drawn > 500) { draw(); drawn = performance.now(); await new Promise((go) => setTimeout(go)); }
  }
  working = false;
  draw();
  const warning = await backend.drift();
  Object.assign($("drift"), { textContent: warning, hidden: !warning });
}

async function add(named) {
  if (!(await loading)) return;
  photos.push(...named);
  draw();
  work();
}

// Of a folder, only the images count.
async function walk(entry, isInside = false) {
  if (isInside && (entry.name.startsWith(".") || (entry.isFile && !IMAGE.test(entry.name)))) return [];
  if (entry.isFile) return [{ name: entry.fullPath.slice(1), file: await new Promise((...ends) => entry.file(...ends)).catch(() => new Blob()) }];
  const reader = entry.createReader(), found = [];
  for (let part; (part = await new Promise((...ends) => reader.readEntries(...ends))).length;) {
    for (const child of part) found.push(...(await walk(child, true)));
  }
  return found.sort((a, b) => (a.name < b.name ? -1 : 1));
}

const named = (files) => [...files].map((file) => ({ name: file.webkitRelativePath || file.name, file }));

async function load() {
  try {
    model = await backend.load((text) => Object.assign($("knows"), { textContent: text, className: "" }));
  } catch (error) {
    const again = Object.assign(element("button", "", "Try again"), { onclick: () => (loading = load()) });
    $("knows").replaceChildren(`The model could not be loaded. ${error.message} `, again);
    $("knows").className = "warning";
    return false;
  }
  const { title, targets } = model, names = targets.length > 1 ? targets.map((each) => each.name) : targets[0].class_names;
  document.title = $("title").textContent = title;
  $("knows").textContent = `It knows ${names.slice(0, MOST_NAMED).join(", ")}${names.length > MOST_NAMED ? ` and ${names.length - MOST_NAMED} more` : ""}.`;
  $("knows").className = "";
  const kept = JSON.parse(sessionStorage.getItem(KEPT));
  if (JSON.stringify(kept?.model) === JSON.stringify(model)) photos = kept.rows.map((row) => ({ ...row, standing: standing(row) }));
  draw();
  return true;
}

for (const input of [$("files"), $("camera")]) input.onchange = () => { add(named(input.files)); input.value = ""; };
$("folder").onchange = () => { add(named($("folder").files).filter(({ file }) => IMAGE.test(file.name) && file.name[0] !== ".")); $("folder").value = ""; };
document.ondragover = (event) => { event.preventDefault(); $("drop").classList.add("over"); };
document.ondragleave = () => $("drop").classList.remove("over");
document.ondrop = async (event) => {
  event.preventDefault();
  document.ondragleave();
  const entries = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  add(entries.length ? (await Promise.all(entries.map((entry) => walk(entry)))).flat() : named(event.dataTransfer.files));
};
document.onpaste = (event) => add(named(event.clipboardData.files));
window.onbeforeunload = (event) => void (model && ((!keep() && !isSaved) || working) ? event.preventDefault() : 0);
window.onpagehide = () => model && keep();
$("large").onclick = () => $("large").close();
$("more").onclick = () => { shown += 5 * PAGE; draw(); };
$("clear").onclick = () => { if (isSaved || confirm("Clear the answers, which you have not downloaded?")) { photos = []; draw(); } };
$("retry").onclick = () => { photos = photos.map((photo) => (photo.error && photo.file ? { name: photo.name, file: photo.file } : photo)); draw(); work(); };
$("download").onclick = () => {
  const href = URL.createObjectURL(new Blob([csvOf(model, photos)], { type: "text/csv" }));
  Object.assign(element("a", ""), { href, download: "predictions.csv" }).click();
  isSaved = true;
};
$("note").textContent = `Or drop photos or a folder here. ${backend.NOTE}`;
let loading = load();
