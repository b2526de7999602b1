// The page of both the service and the static site. backend.js is what differs.
import * as backend from "./backend.js";

const $ = (id) => document.getElementById(id);
const MOST_NAMED = 12, MOST_KEPT = 300;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// Never 100%, which no model can promise.
const percent = (share) => (share > 0.995 ? "over 99%" : `${Math.round(100 * share)}%`);

function described(model, answer) {
  const several = model.targets.length > 1, warnings = [], lines = [];
  if (answer.unknown) warnings.push("Unknown: this is unlike the photos that the model learnt from. Do not trust the answer.");
  for (const target of model.targets) {
    const own = (field) => (several ? answer[field]?.[target.name] : answer[field]);
    const name = several ? `${target.name}: ` : "";
    if (own("flagged")) warnings.push(`Flagged: look at this one.${answer.unknown ? "" : ` It may be ${several && target.kind === "label" ? target.name : name + target.catches.join(" or ")}.`}`);
    if (own("unsure") && !answer.unknown) warnings.push(`Unsure: a person should decide ${several ? target.name : "this one"}.`);
    const label = element(several ? "strong" : "div", several || answer.unknown ? "label" : "label big", name + own("label"));
    lines.push(element("div", "", label, ` ${percent(own("confidence"))} sure`));
    const others = Object.entries(own("probs")).filter(([other, p]) => other !== own("label") && p >= 0.05).sort((a, b) => b[1] - a[1]);
    if (!several && others.length) lines.push(element("p", "soft", `Or ${others.slice(0, 3).map(([other, p]) => `${other} (${percent(p)})`).join(", ")}`));
  }
  return [...[...new Set(warnings)].map((text) => element("p", "warning", text)), ...lines];
}

const loaded = backend.load((text) => ($("knows").textContent = text));
let queue = Promise.resolve();

function add(files) {
  const cards = [...files].map((file) => {
    const image = Object.assign(element("img", ""), { src: URL.createObjectURL(file), alt: "", loading: "lazy" });
    const said = element("div", "said", "Looking…");
    image.onerror = () => (image.style.visibility = "hidden");
    queue = queue.then(async () => {
      try {
        said.replaceChildren(...described(await loaded, await backend.predict(file)));
      } catch (error) {
        said.replaceChildren(element("p", "warning", error.message));
      }
      said.dataset.done = "";
    });
    return element("article", "card answer", image, element("div", "", said, element("p", "soft", file.name)));
  });
  $("answers").prepend(...cards);
  for (const old of [...$("answers").children].slice(Math.max(MOST_KEPT, cards.length))) {
    URL.revokeObjectURL(old.firstChild.src);
    old.remove();
  }
  queue = queue.then(async () => {
    const warning = await backend.drift();
    Object.assign($("drift"), { textContent: warning, hidden: !warning });
  });
}

for (const input of [$("files"), $("camera")]) input.onchange = () => { add(input.files); input.value = ""; };
document.ondragover = (event) => { event.preventDefault(); $("drop").classList.add("over"); };
document.ondragleave = () => $("drop").classList.remove("over");
document.ondrop = (event) => { event.preventDefault(); document.ondragleave(); add(event.dataTransfer.files); };
document.onpaste = (event) => add(event.clipboardData.files);
$("note").textContent = `Or drop them here. ${backend.NOTE}`;

try {
  const { title, targets } = await loaded;
  const names = targets.length > 1 ? targets.map((each) => each.name) : targets[0].class_names;
  document.title = $("title").textContent = title;
  $("knows").textContent = `It knows ${names.slice(0, MOST_NAMED).join(", ")}${names.length > MOST_NAMED ? ` and ${names.length - MOST_NAMED} more` : ""}.`;
} catch (error) {
  Object.assign($("knows"), { textContent: `The model could not be loaded. ${error.message}`, className: "warning" });
}
