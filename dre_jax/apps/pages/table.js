// Answers as the CSV that `dre-jax predict --out` writes.
const FIELDS = ["decision", "label", "confidence", "flagged", "likeliest", "unsure"];
const DETECTED = ["unknown", "unknown_score"];

export const fieldOf = (model, answer, target, field) => (model.targets.length > 1 ? answer[field]?.[target.name] : answer[field]);

function cellsOf(model, { name, answer }) {
  const cells = { input: name };
  for (const target of model.targets) {
    const prefix = ["input", ...DETECTED].includes(target.name) ? `${target.name}_target` : target.name;
    const own = (field) => fieldOf(model, answer, target, field);
    for (const field of FIELDS.filter((each) => own(each === "decision" ? "unsure" : each) !== undefined)) {
      const title = model.targets.length === 1 ? field : field === "label" ? prefix : `${prefix}_${field}`;
      cells[title] = field === "confidence" ? own(field).toFixed(6) : own(field);
    }
  }
  return answer.unknown_score === undefined ? cells : { ...cells, unknown: answer.unknown, unknown_score: answer.unknown_score.toFixed(3) };
}

// A cell that a spreadsheet would run as a formula gets a leading apostrophe.
function written(cell = "") {
  const text = String(cell).replace(/^(?!-\d+(\.\d+)?$)(?=\s*[=+\-@＝＋－＠]|[\t\r\n])/, "'");
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

// A photo without an answer keeps its row, with empty cells.
export function csvOf(model, photos) {
  const rows = photos.map((photo) => (photo.answer ? cellsOf(model, photo) : { input: photo.name }));
  const header = Object.keys(rows.find((row) => Object.keys(row).length > 1) ?? rows[0]);
  return [header, ...rows.map((row) => header.map((title) => row[title]))].map((cells) => `${cells.map(written).join(",")}\r\n`).join("");
}
