// Canvas drawing primitives. Every color is paired with a marker shape or a dash pattern, for color-blind users.

import {createElement} from "./dom.js";

export const TEXT_COLOR = "#1f2933";
export const MUTED_COLOR = "#566270";
export const GRID_COLOR = "#e3e7eb";
// From Okabe and Ito's colorblind-safe palette.
export const CLASS_RGBS = [[0, 114, 178], [230, 159, 0], [0, 158, 115], [204, 121, 167], [213, 94, 0], [86, 180, 233]];
// These two differ in lightness as well as in hue.
const POSITIVE_RGB = [58, 157, 93];
const NEGATIVE_RGB = [111, 36, 148];

// The marker of each class is a regular polygon: its vertex count, and its rotation as a fraction of 360°.
const MARKER_SHAPES = [[12, 0], [3, -0.25], [4, 0.125], [4, 0], [3, 0.25], [5, -0.25]];

export const toCssColor = (rgb, opacity = 1) => `rgb(${rgb.join(" ")} / ${opacity})`;

// Interpolates from white, at `intensity` 0, to `rgb`, at 1.
export const blendWithWhite = (rgb, intensity) => rgb.map(channel => 255 + (channel - 255) * intensity);

export const getSignRgb = value => value < 0 ? NEGATIVE_RGB : POSITIVE_RGB;

// Maps `value` in [-1, 1] to a diverging color scale.
export const getDivergingRgb = value => blendWithWhite(getSignRgb(value), Math.abs(value));

// Decodes the server's base64 int8 data to values in [-1, 1].
export function decodeInt8(base64) {
  const bytes = atob(base64);
  const values = new Float32Array(bytes.length);
  for (let i = 0; i < bytes.length; i++) {
    const signedByte = bytes.charCodeAt(i) << 24 >> 24;
    values[i] = signedByte / 127;
  }
  return values;
}

// Clears `canvas`, and returns a drawing surface whose coordinates are CSS pixels at the device's resolution.
export function prepareCanvas(canvas, width = canvas.clientWidth, height = canvas.clientHeight) {
  const deviceWidth = Math.round(width * devicePixelRatio);
  const deviceHeight = Math.round(height * devicePixelRatio);
  if (canvas.width !== deviceWidth || canvas.height !== deviceHeight) {
    canvas.width = deviceWidth;
    canvas.height = deviceHeight;
  }
  const context = canvas.getContext("2d");
  context.reset();
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "12px system-ui, sans-serif";
  context.textBaseline = "middle";
  context.lineJoin = "round";
  return {context, width, height};
}

// Returns an offscreen canvas in which the pixel at row-major index i has the color `getPixelRgb(i)`.
export function createBitmap(width, height, getPixelRgb) {
  const image = new ImageData(width, height);
  for (let i = 0; i < width * height; i++) {
    image.data.set(getPixelRgb(i), 4 * i);
    image.data[4 * i + 3] = 255;
  }
  const canvas = new OffscreenCanvas(width, height);
  canvas.getContext("2d", {willReadFrequently: true}).putImageData(image, 0, 0);
  return canvas;
}

export function drawPolyline(context, points, color, lineWidth = 1, dashPattern = []) {
  context.beginPath();
  for (const [x, y] of points) context.lineTo(x, y);
  context.strokeStyle = color;
  context.lineWidth = lineWidth;
  context.setLineDash(dashPattern);
  context.stroke();
  context.setLineDash([]);
}

// Draws `text`. If it exceeds `maxWidth`, its middle is elided, because names often differ only at their ends.
export function drawLabel(context, text, x, y, align = "center", maxWidth = Infinity) {
  const characters = [...text];
  while (characters.length > 1 && context.measureText(text).width > maxWidth) {
    characters.splice(characters.length >> 1, 1);
    text = characters.toSpliced((characters.length + 1) >> 1, 0, "…").join("");
  }
  context.fillStyle = MUTED_COLOR;
  context.textAlign = align;
  context.fillText(text, x, y);
}

// Draws the marker of a data point: filled for a training point, and hollow for a test point.
export function drawMarker(context, x, y, classIndex, isTest, radius = 3.2) {
  const [vertexCount, rotation] = MARKER_SHAPES[classIndex];
  const circumradius = radius * (vertexCount < 5 ? 1.3 : 1);
  context.beginPath();
  for (let i = 0; i < vertexCount; i++) {
    const angle = 2 * Math.PI * (i / vertexCount + rotation);
    context.lineTo(x + circumradius * Math.cos(angle), y + circumradius * Math.sin(angle));
  }
  context.closePath();
  const rgb = CLASS_RGBS[classIndex];
  context.fillStyle = isTest ? "white" : toCssColor(rgb);
  context.strokeStyle = toCssColor(rgb.map(channel => 0.7 * channel));
  context.lineWidth = isTest ? 1 : 0.6;
  context.fill();
  context.stroke();
}

// Creates a legend entry with `text`, and a symbol that `drawSymbol` draws on the context passed to it.
export function createLegendEntry(text, drawSymbol, isLine = false) {
  const canvas = createElement("canvas", {className: isLine ? "line-sample" : "", ariaHidden: "true"});
  drawSymbol(prepareCanvas(canvas, isLine ? 26 : 14, 14).context);
  return createElement("span", {}, canvas, text);
}
