// The page's backend in a static site: ONNX Runtime, in the browser.
import * as ort from "./ort.js";
import { pixelsOf } from "./pixels.js";

export const NOTE = "Photos never leave this device.";
const STALLED_MS = 30000;
const here = (name) => new URL(name, import.meta.url).href;
ort.env.wasm.wasmPaths = { mjs: here("ort-wasm.js") };
let model, session;

// However long it takes, as long as bytes keep coming.
async function download(name, say, cache) {
  const stop = new AbortController(), parts = [];
  let timer = setTimeout(() => stop.abort(), STALLED_MS), size = 0;
  try {
    const response = await fetch(here(name), { signal: stop.signal, cache });
    if (!response.ok) throw new Error();
    const reader = response.body.getReader();
    for (let part; !(part = await reader.read()).done;) {
      clearTimeout(timer);
      timer = setTimeout(() => stop.abort(), STALLED_MS);
      parts.push(part.value);
      say(`Loading the model… ${((size += part.value.length) / 1e6).toFixed(0)} MB`);
    }
    return new Blob(parts);
  } catch {
    throw new Error(`The download of ${name.split("?")[0]} failed or stalled.`);
  } finally {
    clearTimeout(timer);
  }
}

export async function load(say) {
  say("Loading the model…");
  model = JSON.parse(await (await download("model.json", say, "no-store")).text());
  ort.env.wasm.wasmBinary = await (await download("ort.wasm", say)).arrayBuffer();
  session = await ort.InferenceSession.create(await (await download(`model.onnx?${model.version}`, say)).arrayBuffer());
  return model;
}

export const drift = () => "";

// The same fields as the service's answer.
export async function predict(file) {
  const images = new ort.Tensor("uint8", await pixelsOf(file, model), [1, ...model.shape]);
  const outputs = await session.run({ images }), several = model.targets.length > 1;
  const answer = { unknown: Boolean(outputs.unknown?.data[0]), unknown_score: outputs.unknown_score?.data[0] };
  const columns = [...outputs.probs.data];
  for (const { name, kind, class_names, catches } of model.targets) {
    const own = (field) => outputs[several ? `${name}_${field}` : field]?.data[0];
    const flag = (field) => (own(field) === undefined ? undefined : Boolean(own(field)));
    const values = columns.splice(0, several && kind === "label" ? 1 : class_names.length);
    if (values.length === 1) values.unshift(1 - values[0]);
    const probs = new Map(class_names.map((each, at) => [each, values[at]]));
    const best = (names) => names.reduce((first, second) => (probs.get(second) > probs.get(first) ? second : first));
    const label = own("flagged") ? best(catches) : class_names[own("cheapest")] ?? best(class_names);
    const fields = {
      decision: answer.unknown ? "(unknown)" : own("unsure") ? "(unsure)" : label,
      label, confidence: probs.get(label), flagged: flag("flagged"), unsure: flag("unsure"), probs: Object.fromEntries(probs),
      likeliest: catches.length || own("cheapest") !== undefined ? best(class_names) : undefined,
    };
    for (const [field, value] of Object.entries(fields)) answer[field] = several ? { ...answer[field], [name]: value } : value;
  }
  return answer;
}
