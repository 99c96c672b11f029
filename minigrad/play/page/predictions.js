// Each model's predictions: the decision boundary or the fitted curve or, with more inputs, the errors on the test set.

import {
  CLASS_RGBS, TEXT_COLOR, blendWithWhite, createBitmap, createLegendEntry, decodeInt8, drawLabel, drawMarker,
  drawPolyline, prepareCanvas, toCssColor,
} from "./canvas.js";
import {computeRange, drawAxes} from "./charts.js";
import {createElement, createTable, formatInteger, formatLoss, getElement, setText, updateChildren} from "./dom.js";

const PLOT_TYPES = {
  boundary: {title: "Decision boundary", drawPlot: drawBoundary},
  curve: {title: "Fitted curve", drawPlot: drawCurve},
  residuals: {title: "Residuals on the test set", drawPlot: drawResiduals},
  confusion: {title: "Confusion matrix on the test set"},  // an HTML table, so it has no `drawPlot`
};
const IMAGE_RGB = [31, 41, 51];

// The data points of the boundary plot are constant and are the slowest part to draw, so their image is cached.
let scatterCache = {};

export function renderPredictions(dataset, frame) {
  const {title, drawPlot} = PLOT_TYPES[dataset.plotType];
  const isComparison = frame.trainers.length > 1;
  getElement("results").classList.toggle("comparison", isComparison);
  const container = getElement("predictions");
  const createFigures = () => frame.trainers.map(() => getElement("prediction-template").content.cloneNode(true));
  updateChildren(container, [dataset.plotType, isComparison], createFigures);
  frame.trainers.forEach((trainer, trainerIndex) => {
    const figure = container.children[trainerIndex];
    const stopNote = trainer.step < frame.step ? `, stopped at step ${formatInteger(trainer.step)}` : "";
    setText(figure.querySelector("h2"), isComparison ? trainer.name + stopNote : title);
    const metricsBySplit = [["Training", trainer.trainingMetrics], ["Test", trainer.testMetrics]];
    updateChildren(figure.querySelector(".metrics"), metricsBySplit, entries => entries.map(createMetricsElement));

    const canvas = figure.querySelector("canvas");
    const confusionContainer = figure.querySelector(".confusion");
    canvas.hidden = !drawPlot;
    canvas.ariaLabel = title;
    confusionContainer.hidden = Boolean(drawPlot);
    if (drawPlot) {
      drawPlot(prepareCanvas(canvas), dataset, trainer.predictions);
    } else {
      const confusionData = [dataset.classes, dataset.shortClassNames, trainer.predictions.confusionMatrix];
      updateChildren(confusionContainer, confusionData, () => [createConfusionTable(...confusionData)]);
    }
    updateChildren(figure.querySelector(".legend"), [dataset.plotType, dataset.classes], createLegend);
    const {worstExamples = []} = trainer.predictions;
    updateChildren(figure.querySelector(".worst-examples"), worstExamples, createWorstExamples);
  });
}

function createMetricsElement([splitName, {loss, metricName, metricText}]) {
  const lossElement = createElement("span", {}, `${splitName} loss `, createElement("b", {}, formatLoss(loss)));
  const metricElement = createElement("span", {}, createElement("b", {}, metricText), ` ${metricName}`);
  return createElement("span", {}, lossElement, metricElement);
}

function getInputLabel(dataset, inputIndex) {
  return dataset.inputNames[inputIndex] + (dataset.isTable ? ", scaled" : "");
}

// Returns [points, isTest] for each split. The test points come first, so that the training points are drawn on top.
const getPointsBySplit = dataset => [[dataset.testPoints, true], [dataset.trainingPoints, false]];

function drawBoundary({context, width, height}, dataset, predictions) {
  const probabilities = decodeInt8(predictions.probabilities);
  const classCount = dataset.classes.length;
  const bitmap = createBitmap(predictions.gridSize, predictions.gridSize, cellIndex => {
    const cellProbabilities = probabilities.subarray(cellIndex * classCount, (cellIndex + 1) * classCount);
    const maxProbability = Math.max(...cellProbabilities);
    const predictedClass = cellProbabilities.indexOf(maxProbability);
    const margin = maxProbability - Math.max(...cellProbabilities.filter((_, i) => i !== predictedClass));
    return blendWithWhite(CLASS_RGBS[predictedClass], (predictedClass === 0 ? 0.42 : 0.3) * margin);
  });
  context.drawImage(bitmap, 0, 0, width, height);
  const deviceWidth = context.canvas.width;
  if (scatterCache.dataset !== dataset || scatterCache.deviceWidth !== deviceWidth) {
    scatterCache = {dataset, deviceWidth, image: createScatterImage(dataset, width, height)};
  }
  if (width) context.drawImage(scatterCache.image, 0, 0, width, height);
}

function createScatterImage(dataset, width, height) {
  const {context} = prepareCanvas(new OffscreenCanvas(1, 1), width, height);
  const scale = width / 2 / dataset.axisLimit;
  const radius = Math.min(3.2, width / 110 + 0.3);
  for (const [points, isTest] of getPointsBySplit(dataset)) {
    for (const [x, y, classIndex] of points) {
      drawMarker(context, width / 2 + scale * x, height / 2 - scale * y, classIndex, isTest, radius);
    }
  }
  drawLabel(context, `${getInputLabel(dataset, 0)} →`, width - 4, height - 9, "right", width - 8);
  drawLabel(context, `↑ ${getInputLabel(dataset, 1)}`, 4, 10, "left", width - 8);
  return context.canvas;
}

function drawCurve(surface, dataset, {curve}) {
  const xRange = [-dataset.axisLimit, dataset.axisLimit];
  const yRange = computeRange([...dataset.trainingPoints, ...dataset.testPoints].map(([, y]) => y));
  const axisOptions = {xLabel: getInputLabel(dataset, 0), yLabel: dataset.targetName};
  const toCanvasPoint = drawAxes(surface, xRange, yRange, axisOptions);
  for (const [points, isTest] of getPointsBySplit(dataset)) {
    for (const point of points) drawMarker(surface.context, ...toCanvasPoint(...point), 0, isTest, 2.4);
  }
  drawPolyline(surface.context, curve.map(point => toCanvasPoint(...point)), TEXT_COLOR, 2.5);
}

function drawResiduals(surface, dataset, {residuals}) {
  const xRange = computeRange(residuals.map(([prediction]) => prediction));
  const yRange = computeRange(residuals.flatMap(([, residual]) => [residual, -residual]));
  const axisOptions = {xLabel: `predicted ${dataset.targetName}`, yLabel: "true − predicted"};
  const toCanvasPoint = drawAxes(surface, xRange, yRange, axisOptions);
  for (const point of residuals) drawMarker(surface.context, ...toCanvasPoint(...point), 0, true, 2.6);
  drawPolyline(surface.context, xRange.map(x => toCanvasPoint(x, 0)), TEXT_COLOR);
}

function createConfusionTable(classes, shortNames, counts) {
  // Long class names do not fit in the header, so the columns are numbered instead.
  const isNumbered = shortNames.some(name => name.length > 2) && shortNames.join("").length > 28;
  const header = ["", ...shortNames.map((name, i) => isNumbered ? i + 1 : name)];
  const table = createTable(header, counts.map(row => row.map(count => count || "·")));
  table.className = classes.length > 10 ? "many-classes" : "";
  [...table.tBodies[0].rows].forEach((row, trueClass) => {
    const rowSum = counts[trueClass].reduce((a, b) => a + b) || 1;
    [...row.cells].forEach((cell, predictedClass) => {
      const isCorrect = predictedClass === trueClass;
      const opacity = 0.45 * Math.sqrt(counts[trueClass][predictedClass] / rowSum);
      cell.className = isCorrect ? "correct" : "";
      cell.style.background = toCssColor(CLASS_RGBS[isCorrect ? 0 : 1], opacity);
    });
    const rowLabel = isNumbered ? `${trueClass + 1}. ${shortNames[trueClass]}` : shortNames[trueClass];
    row.prepend(createElement("th", {scope: "row", title: classes[trueClass]}, rowLabel));
  });
  return table;
}

function createLegend([plotType, classes]) {
  if (plotType === "confusion") return ["Rows are true classes, and columns are predicted classes."];
  if (plotType === "residuals") return [];
  const classEntries = classes.map((name, classIndex) => {
    return createLegendEntry(name, context => drawMarker(context, 7, 7, classIndex, false, 4));
  });
  return [...classEntries, createLegendEntry("hollow: test points", context => drawMarker(context, 7, 7, 0, true, 4))];
}

function createWorstExamples(examples) {
  if (!examples.length) return [];
  const heading = createElement("h3", {}, "Examples with the highest loss");
  if (examples[0].image) return [heading, createElement("ul", {}, ...examples.map(createImageExample))];
  const rows = examples.map(({rowLabel, target, prediction}) => [rowLabel, target, prediction]);
  return [heading, createTable(["Row", "True", "Predicted"], rows)];
}

function createImageExample({image, imageSize, target, prediction}) {
  const pixels = decodeInt8(image);
  const bitmap = createBitmap(imageSize, imageSize, i => blendWithWhite(IMAGE_RGB, pixels[i]));
  const canvas = createElement("canvas", {width: imageSize, height: imageSize, ariaHidden: "true"});
  canvas.getContext("2d").drawImage(bitmap, 0, 0);
  return createElement("li", {}, canvas, `true ${target}\npredicted\n${prediction}`);
}
