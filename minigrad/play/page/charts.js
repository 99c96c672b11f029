// Chart axes, and the line charts of the loss and of one weight by step.

import {
  GRID_COLOR, MUTED_COLOR, TEXT_COLOR, createLegendEntry, drawLabel, drawPolyline, prepareCanvas,
} from "./canvas.js";
import {getElement, updateChildren} from "./dom.js";

const TRAINER_STYLES = [{color: TEXT_COLOR, lineWidth: 1.6}, {color: "#d55e00", lineWidth: 2.6}];
// `columnIndex` refers to the entries of `lossHistory`, which are [step, training loss, test loss].
const SPLITS = [
  {name: "training", columnIndex: 1, dashPattern: []},
  {name: "test", columnIndex: 2, dashPattern: [5, 4]},
];
const MAX_TICK_COUNT = 30;

// Returns the [min, max] of the finite `values`, with a margin on both sides.
export function computeRange(values) {
  const finiteValues = values.filter(Number.isFinite);
  if (!finiteValues.length) return [0, 1];
  const min = Math.min(...finiteValues);
  const max = Math.max(...finiteValues);
  const margin = 0.06 * (max - min) || 0.1 * Math.abs(max) || 1;
  return [min - margin, max + margin];
}

// Returns about `targetCount` [value, label] pairs, spaced by 1, 2 or 5 times a power of 10.
function computeTicks([min, max], targetCount, minSpacing = 0) {
  const targetSpacing = (max - min) / targetCount;
  const powerOfTen = 10 ** Math.floor(Math.log10(targetSpacing));
  const multiplier = [1, 2, 5, 10].find(candidate => candidate * powerOfTen >= targetSpacing);
  const spacing = Math.max(minSpacing, powerOfTen * multiplier);
  const firstIndex = Math.ceil(min / spacing);
  const tickCount = Math.floor(max / spacing) - firstIndex + 1;
  if (Number.isNaN(tickCount) || tickCount > MAX_TICK_COUNT) return [];
  const values = Array.from({length: tickCount}, (_, i) => (firstIndex + i) * spacing);
  return values.map(value => [value, formatTick(value, Math.abs(value) > 1000 * spacing)]);
}

function formatTick(value, needsAllDigits = false) {
  const magnitude = Math.abs(value);
  if (magnitude && (magnitude < 1e-4 || magnitude >= 1e15)) return Number(value.toPrecision(14)).toExponential();
  const notation = magnitude < 1e4 || needsAllDigits ? "standard" : "compact";
  return (value + 0).toLocaleString("en", {maximumSignificantDigits: 14, notation});  // adding 0 converts -0 to 0
}

// Draws the grid lines and labels, and returns a function from data coordinates to canvas coordinates.
// If `isLogY` is true, y coordinates are base-10 logarithms.
export function drawAxes({context, width, height}, xRange, yRange, options) {
  const {xLabel, yLabel = "", isLogY = false, isIntegerX = false} = options;
  const measureLabels = ticks => Math.max(30, ...ticks.map(([, label]) => context.measureText(label).width));
  const yTicks = computeTicks(yRange, Math.max(4, height / 45), isLogY ? 1 : 0)
    .map(([y, label]) => [y, isLogY ? formatTick(10 ** y) : label]);
  const [xMin, xMax] = xRange;
  const [yMin, yMax] = yRange;
  const left = 8 + measureLabels(yTicks);
  const right = width - 12;
  const top = yLabel ? 22 : 8;
  const bottom = height - 34;
  const toCanvasPoint = (x, y) => [
    left + (right - left) * (x - xMin) / (xMax - xMin),
    bottom + (top - bottom) * (y - yMin) / (yMax - yMin),
  ];
  for (const [y, label] of yTicks) {
    drawPolyline(context, [toCanvasPoint(xMin, y), toCanvasPoint(xMax, y)], GRID_COLOR);
    drawLabel(context, label, left - 6, toCanvasPoint(xMin, y)[1], "right");
  }
  const xTickCount = (right - left) / (30 + measureLabels(computeTicks(xRange, 5)));
  for (const [x, label] of computeTicks(xRange, xTickCount, isIntegerX ? 1 : 0)) {
    drawLabel(context, label, toCanvasPoint(x, yMin)[0], bottom + 11);
  }
  drawPolyline(context, [[left, bottom], [right, bottom]], MUTED_COLOR);
  drawLabel(context, xLabel, (left + right) / 2, height - 7, "center", width - left);
  drawLabel(context, yLabel, 0, 8, "left", width);
  return toCanvasPoint;
}

const computeLogLoss = loss => Math.log10(Math.max(loss ?? Infinity, 1e-8));

function computeLogLossRange(trainers) {
  const entries = trainers.flatMap(trainer => trainer.lossHistory);
  const logLosses = entries.flatMap(([, ...losses]) => losses.map(computeLogLoss));
  const [min, max] = computeRange(logLosses);
  // The cap at 1000 times the initial loss keeps a diverging optimizer from flattening the other one's curves.
  const [, initialLoss] = trainers[0].lossHistory[0];
  const cappedMax = Math.min(max, computeLogLoss(initialLoss) + 3);
  return [Math.floor(Math.min(min, max - 0.5)), Math.max(cappedMax, Math.floor(min) + 1)];
}

export function renderLossChart({trainers, checkpointSteps, step}) {
  const surface = prepareCanvas(getElement("loss-chart"));
  const lastStep = checkpointSteps.at(-1);
  const yRange = computeLogLossRange(trainers);
  const axisOptions = {xLabel: "step", isLogY: true, isIntegerX: true};
  const toCanvasPoint = drawAxes(surface, [0, Math.max(lastStep, 10)], yRange, axisOptions);
  trainers.forEach((trainer, trainerIndex) => {
    const {color, lineWidth} = TRAINER_STYLES[trainerIndex];
    for (const {columnIndex, dashPattern} of SPLITS) {
      const points = trainer.lossHistory.map(entry => toCanvasPoint(entry[0], computeLogLoss(entry[columnIndex])));
      drawPolyline(surface.context, points, color, lineWidth, dashPattern);
      drawCurrentPoint(surface.context, points[checkpointSteps.indexOf(step)], color);
    }
  });
  if (step < lastStep) drawPolyline(surface.context, yRange.map(y => toCanvasPoint(step, y)), MUTED_COLOR, 1, [2, 3]);
  updateChildren(getElement("loss-legend"), trainers.map(trainer => trainer.name), createLossLegend);
}

function createLossLegend(trainerNames) {
  return trainerNames.flatMap((trainerName, trainerIndex) => SPLITS.map(split => {
    const {color, lineWidth} = TRAINER_STYLES[trainerIndex];
    const text = trainerNames.length > 1 ? `${trainerName}, ${split.name}` : split.name;
    const drawSymbol = context => drawPolyline(context, [[0, 7], [26, 7]], color, lineWidth, split.dashPattern);
    return createLegendEntry(text, drawSymbol, true);
  }));
}

// Plots `history`, which is a list of [step, value].
export function renderWeightHistory(history) {
  const surface = prepareCanvas(getElement("weight-history"));
  const [lastStep] = history.at(-1);
  const yRange = computeRange(history.map(([, value]) => value));
  const axisOptions = {xLabel: "value by step", isIntegerX: true};
  const toCanvasPoint = drawAxes(surface, [0, Math.max(lastStep, 10)], yRange, axisOptions);
  const points = history.map(([step, value]) => toCanvasPoint(step, value));
  drawPolyline(surface.context, points, TEXT_COLOR, 1.6);
  drawCurrentPoint(surface.context, points.at(-1), TEXT_COLOR);
}

function drawCurrentPoint(context, [x, y], color) {
  context.beginPath();
  context.arc(x, y, 2.8, 0, 2 * Math.PI);
  context.fillStyle = color;
  context.fill();
}
