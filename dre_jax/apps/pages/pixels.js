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
const TURNS = { // By EXIF orientation, as a canvas takes them.
  1: [1, 0, 0, 1], 2: [-1, 0, 0, 1], 3: [-1, 0, 0, -1], 4: [1, 0, 0, -1],
  5: [0, 1, 1, 0], 6: [0, 1, -1, 0], 7: [0, -1, -1, 0], 8: [0, -1, 1, 0],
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

// The chunks of a PNG or WebP file, each as its name, its start, its content and its end.
function* chunks(bytes) {
  const view = new DataView(bytes.buffer), text = (at) => String.fromCharCode(...bytes.subarray(at, at + 4));
  const isPng = text(0) === "\x89PNG";
  if (!isPng && text(8) !== "WEBP") return;
  for (let at = isPng ? 8 : 12; at + 8 <= bytes.length;) {
    const size = isPng ? view.getUint32(at) : view.getUint32(at + 4, true), end = at + 8 + size + (isPng ? 4 : size % 2);
    yield [text(isPng ? at + 4 : at), at, bytes.subarray(at + 8, at + 8 + size), end];
    at = end;
  }
}

function orientationIn(exif) {
  const tiff = new DataView(exif.slice(exif[0] === 69 ? 6 : 0).buffer), isLittle = tiff.getUint8(0) === 73;
  const table = tiff.getUint32(4, isLittle), end = table + 2 + 12 * tiff.getUint16(table, isLittle);
  for (let at = table + 2; at < end; at += 12) if (tiff.getUint16(at, isLittle) === 274) return tiff.getUint16(at + 8, isLittle);
  return 1;
}

// Browsers differ on a PNG's or WebP's orientation, so that is taken out and applied here. They
// also follow a gamma and a grey profile, where the model follows only a profile of colours.
function inspected(bytes) {
  const start = new TextDecoder("latin1").decode(bytes.subarray(0, 1 << 20));
  let parts = [bytes], orientation = 1, hasProfile = /(RGB |CMYK)(XYZ |Lab )[^]{12}acsp/.test(start);
  for (const [name, first, content, end] of chunks(bytes)) {
    if (name === "iCCP") hasProfile = Boolean(bytes[25] & 2);
    if (name === "VP8X") content[0] &= ~8;
    if (name === "EXIF") bytes[first] = 74;
    if (name === "eXIf") parts = [bytes.subarray(0, first), bytes.subarray(end)];
    try {
      if (name.toLowerCase() === "exif") orientation = orientationIn(content);
    } catch {} // Damaged EXIF data says nothing about the pixels.
  }
  return { blob: new Blob(parts), orientation, hasProfile };
}

export async function pixelsOf(file, { shape: [rows, columns, channels], resample, stretch, srgb }) {
  const { blob, orientation, hasProfile } = inspected(new Uint8Array(await file.arrayBuffer()));
  const options = { imageOrientation: "from-image", colorSpaceConversion: srgb && hasProfile ? "default" : "none" };
  const photo = await createImageBitmap(blob, options).catch(() => {
    throw new Error("This browser cannot read that file as an image.");
  });
  const shrink = Math.min(1, Math.sqrt(MOST_PIXELS / (photo.width * photo.height)));
  const sides = [photo.width, photo.height].map((side) => Math.max(1, Math.floor(side * shrink)));
  const [a, b, c, d] = TURNS[orientation] ?? TURNS[1], [width, height] = a ? sides : [sides[1], sides[0]];
  const canvas = Object.assign(document.createElement("canvas"), { width, height }).getContext("2d");
  Object.assign(canvas, { fillStyle: "white", imageSmoothingQuality: "high" }).fillRect(0, 0, width, height);
  canvas.setTransform(a, b, c, d, a + c < 0 ? width : 0, b + d < 0 ? height : 0);
  canvas.drawImage(photo, 0, 0, ...sides);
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
