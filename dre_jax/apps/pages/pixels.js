// A photo's pixels as the model read them in training. A canvas would scale with a filter of its own.
const sinc = (x) => (x ? Math.sin(Math.PI * x) / (Math.PI * x) : 1);
const FILTERS = { // Pillow's, each with its reach.
  nearest: [0.5, (x) => x > -0.5 && x <= 0.5],
  box: [0.5, (x) => x > -0.5 && x <= 0.5],
  bilinear: [1, (x) => Math.max(0, 1 - Math.abs(x))],
  hamming: [1, (x) => (Math.abs(x) < 1) * sinc(x) * (0.54 + 0.46 * Math.cos(Math.PI * x))],
  bicubic: [2, (x) => ((x = Math.abs(x)) < 1 ? (1.5 * x - 2.5) * x * x + 1 : (x < 2) * -0.5 * (x - 1) * (x - 2) ** 2)],
  lanczos: [3, (x) => (Math.abs(x) < 3) * sinc(x) * sinc(x / 3)],
};
const MOST_PIXELS = 16e6; // That a phone's canvas holds.

// Scales the middle `span` of each row to `size`, and turns rows into columns.
function scaled({ data, width, height }, span, size, resample) {
  const [reach, filter] = FILTERS[resample], step = span / size, out = new Uint8ClampedArray(4 * size * height);
  const stretch = resample === "nearest" ? 1 : Math.max(step, 1);
  for (let x = 0; x < size; x++) {
    const centre = (width - span) / 2 + (x + 0.5) * step;
    const first = Math.max(0, Math.floor(centre - reach * stretch + 0.5));
    const count = Math.min(width, Math.floor(centre + reach * stretch + 0.5)) - first;
    const weights = Float64Array.from({ length: count }, (_, at) => filter((first + at + 0.5 - centre) / stretch));
    const total = weights.reduce((a, b) => a + b);
    for (let y = 0; y < height; y++) {
      for (let channel = 0; channel < 3; channel++) {
        let sum = 0;
        for (let at = 0; at < count; at++) sum += weights[at] * data[4 * (y * width + first + at) + channel];
        out[4 * (x * height + y) + channel] = Math.round(sum / total);
      }
    }
  }
  return { data: out, width: height, height: size };
}

export async function pixelsOf(file, { shape: [rows, columns, channels], resample, stretch, decoding }) {
  const options = { imageOrientation: "from-image", colorSpaceConversion: decoding > 1 ? "default" : "none" };
  const photo = await createImageBitmap(file, options).catch(() => {
    throw new Error("This browser cannot read that file as an image.");
  });
  const shrink = Math.min(1, Math.sqrt(MOST_PIXELS / (photo.width * photo.height)));
  const [width, height] = [photo.width, photo.height].map((side) => Math.max(1, Math.floor(side * shrink)));
  const canvas = Object.assign(document.createElement("canvas"), { width, height }).getContext("2d");
  Object.assign(canvas, { fillStyle: "white", imageSmoothingQuality: "high" }).fillRect(0, 0, width, height);
  canvas.drawImage(photo, 0, 0, width, height);
  photo.close();
  const whole = canvas.getImageData(0, 0, width, height), values = whole.data;
  for (let at = 0; channels === 1 && at < values.length; at += 4) {
    values[at] = 0.299 * values[at] + 0.587 * values[at + 1] + 0.114 * values[at + 2];
  }
  const cover = Math.min(width / columns, height / rows);
  const across = scaled(whole, stretch ? width : cover * columns, columns, resample);
  const { data } = scaled(across, stretch ? height : cover * rows, rows, resample);
  return new Uint8Array(data.filter((_, at) => at % 4 < channels));
}
