// The page's backend in a static site: ONNX Runtime, in the browser.
import * as ort from "./ort.js";
import { pixelsOf } from "./pixels.js";

export const NOTE = "Photos never leave this device.";
const here = (name) => new URL(name, import.meta.url).href;
ort.env.wasm.wasmPaths = { mjs: here("ort-wasm.js"), wasm: here("ort.wasm") };
let model, session;

export async function load(say) {
  say("Loading the model…");
  model = await (await fetch(here("model.json"))).json();
  session = await ort.InferenceSession.create(here("model.onnx"));
  return model;
}

export const drift = () => "";

// The same fields as the service's answer.
export async function predict(file) {
  const images = new ort.Tensor("uint8", await pixelsOf(file, model), [1, ...model.shape]);
  const outputs = await session.run({ images }), several = model.targets.length > 1;
  const answer = { unknown: Boolean(outputs.unknown?.data[0]) }, columns = [...outputs.probs.data];
  for (const { name, kind, class_names } of model.targets) {
    const own = (field) => outputs[several ? `${name}_${field}` : field]?.data[0];
    const probs = columns.splice(0, several && kind === "label" ? 1 : class_names.length);
    if (probs.length === 1) probs.unshift(1 - probs[0]);
    const said = Number(own("cheapest") ?? probs.indexOf(Math.max(...probs)));
    const fields = {
      label: class_names[said], confidence: probs[said], unsure: Boolean(own("unsure")), flagged: Boolean(own("flagged")),
      probs: Object.fromEntries(class_names.map((each, at) => [each, probs[at]])),
    };
    for (const [field, value] of Object.entries(fields)) answer[field] = several ? { ...answer[field], [name]: value } : value;
  }
  return answer;
}
