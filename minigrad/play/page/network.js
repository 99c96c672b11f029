// The network diagram, and the weight matrix of the selected layer. A click on either selects a weight.
// Column 0 of the diagram is the input, so layer i connects column i to column i + 1.

import {
  MUTED_COLOR, TEXT_COLOR, createBitmap, decodeInt8, drawLabel, drawPolyline, getDivergingRgb, getSignRgb,
  prepareCanvas, toCssColor,
} from "./canvas.js";
import {getElement, setText} from "./dom.js";

// Lengths in CSS pixels.
const TOP_MARGIN = 22;
const BOTTOM_MARGIN = 18;
const ROW_HEIGHT = 24;
const MAX_CLICK_DISTANCE = 14;

let clickTargets = {edges: [], units: []};
let matrixLayout;  // the layer index and shape of the rendered matrix; undefined before the first frame

export function getLayerName(layerIndex, layerSizes) {
  return layerIndex === layerSizes.length - 2 ? "output" : `hidden ${layerIndex + 1}`;
}

export function getUnitName(dataset, layerSizes, columnIndex, unitIndex) {
  if (columnIndex === 0) return dataset.inputNames[unitIndex];
  if (columnIndex < layerSizes.length - 1) return `unit ${unitIndex}`;
  return dataset.classes[unitIndex] ?? dataset.targetName;
}

// Calls `onSelect` with the selection whenever the user clicks a weight in the diagram or in the matrix.
export function addCanvasListeners(onSelect) {
  for (const [id, findWeight] of [["network", findWeightInDiagram], ["weight-matrix", findWeightInMatrix]]) {
    const canvas = getElement(id);
    canvas.addEventListener("click", event => {
      if (!matrixLayout) return;
      const selection = findWeight(event.offsetX, event.offsetY, canvas);
      if (selection) onSelect(selection);
    });
  }
}

function findWeightInMatrix(x, y, canvas) {
  return {
    layerIndex: matrixLayout.layerIndex,
    unitIndex: Math.floor(y / canvas.clientHeight * matrixLayout.rowCount),
    inputIndex: Math.floor(x / canvas.clientWidth * matrixLayout.columnCount),
  };
}

// Returns the bias of the unit at (x, y), or else the weight of the nearest edge, or null if no edge is close.
function findWeightInDiagram(x, y) {
  const containsPoint = unit => Math.max(Math.abs(unit.x - x), Math.abs(unit.y - y)) <= unit.halfSize;
  const clickedUnit = clickTargets.units.find(containsPoint);
  if (clickedUnit) return clickedUnit.selection;
  const computeDistance = ({endpoints: [[x0, y0], [x1, y1]]}) => {
    if (x < x0 || x > x1) return Infinity;
    return Math.abs((x - x0) * (y1 - y0) - (y - y0) * (x1 - x0)) / Math.hypot(x1 - x0, y1 - y0);
  };
  const nearestEdge = clickTargets.edges.reduce((a, b) => computeDistance(b) < computeDistance(a) ? b : a);
  return computeDistance(nearestEdge) < MAX_CLICK_DISTANCE ? nearestEdge.selection : null;
}

function isSameWeight(a, b) {
  return a.layerIndex === b.layerIndex && a.unitIndex === b.unitIndex && a.inputIndex === b.inputIndex;
}

export function renderNetwork(dataset, {network, selection, showsGradients}) {
  const {layerSizes} = network;
  const matrices = network.matrices.map(decodeInt8);
  const canvas = getElement("network");
  const rowCount = Math.max(8, ...network.inactiveFlags.map(flags => flags.length));
  canvas.style.height = `${TOP_MARGIN + BOTTOM_MARGIN + ROW_HEIGHT * rowCount}px`;
  const surface = prepareCanvas(canvas);
  const columns = computeLayout(surface, dataset, network);
  clickTargets = {edges: [], units: []};
  matrices.forEach((matrix, layerIndex) => drawEdges(surface.context, matrix, layerIndex, columns, layerSizes));
  const selectedEdge = clickTargets.edges.find(edge => isSameWeight(edge.selection, selection));
  if (selectedEdge) {
    drawPolyline(surface.context, selectedEdge.endpoints, "white", 7);
    drawPolyline(surface.context, selectedEdge.endpoints, TEXT_COLOR, 3);
  }
  columns.forEach((units, columnIndex) => {
    drawUnits(surface, units, columnIndex, dataset, network, selection);
    drawColumnLabels(surface, units, columnIndex, layerSizes);
  });

  const quantity = showsGradients ? "gradient" : "weight";
  const note = `Each heatmap is a unit, and shows ${network.heatmapDescription}. ` +
    "A crossed-out unit always outputs 0. " +
    `The largest absolute ${quantity} per layer is ${network.maxMagnitudes.join(", ")}. ` +
    "Click a unit to select its bias.";
  setText(getElement("network-note"), note);
  const {layerIndex} = selection;
  const layerName = getLayerName(layerIndex, layerSizes);
  setText(getElement("matrix-title"), `The ${quantity} matrix of ${layerName}: a row per unit, bias last`);
  matrixLayout = {layerIndex, rowCount: layerSizes[layerIndex + 1], columnCount: layerSizes[layerIndex] + 1};
  drawMatrix(matrices[layerIndex], selection);
}

// Returns the center and size of every visible unit, by column.
function computeLayout({context, width, height}, dataset, {layerSizes, unitOffsets, inactiveFlags}) {
  const maxLabelWidth = width * (layerSizes.length > 5 ? 0.13 : 0.24);
  const measureLabels = columnIndex => {
    const labelWidths = inactiveFlags[columnIndex].map((_, i) => {
      const name = getUnitName(dataset, layerSizes, columnIndex, unitOffsets[columnIndex] + i);
      return context.measureText(name).width;
    });
    return Math.min(maxLabelWidth, 4 + Math.max(...labelWidths));
  };
  const left = measureLabels(0) + 20;
  const right = width - measureLabels(layerSizes.length - 1) - 20;
  const columnSpacing = (right - left) / (layerSizes.length - 1);
  const centerY = (TOP_MARGIN + height - BOTTOM_MARGIN) / 2;
  return inactiveFlags.map(({length: unitCount}, columnIndex) => {
    const rowSpacing = Math.min(56, (height - TOP_MARGIN - BOTTOM_MARGIN) / unitCount);
    const halfSize = Math.min(17, rowSpacing / 2 - 1.5, columnSpacing / 4);
    return Array.from({length: unitCount}, (_, i) => ({
      x: left + columnSpacing * columnIndex,
      y: centerY + rowSpacing * (i - (unitCount - 1) / 2),
      halfSize,
      columnSpacing,
      unitIndex: unitOffsets[columnIndex] + i,
    }));
  });
}

function drawEdges(context, matrix, layerIndex, columns, layerSizes) {
  const rowLength = layerSizes[layerIndex] + 1;  // includes the bias
  for (const target of columns[layerIndex + 1]) {
    for (const source of columns[layerIndex]) {
      const value = matrix[target.unitIndex * rowLength + source.unitIndex];
      const magnitude = Math.abs(value);
      const endpoints = [[source.x + source.halfSize, source.y], [target.x - target.halfSize, target.y]];
      const selection = {layerIndex, unitIndex: target.unitIndex, inputIndex: source.unitIndex};
      clickTargets.edges.push({endpoints, selection});
      const color = magnitude ? toCssColor(getSignRgb(value), 0.1 + 0.85 * magnitude ** 2) : "#0001";
      drawPolyline(context, endpoints, color, 0.5 + 2.5 * magnitude ** 3, value < 0 ? [5, 2] : []);
    }
  }
}

function drawUnits({context, width}, units, columnIndex, dataset, network, selection) {
  const {layerSizes} = network;
  const [heatmapWidth, heatmapHeight] = network.heatmapShape;
  const heatmapValues = decodeInt8(network.heatmaps[columnIndex]);
  const spriteSheet = createBitmap(heatmapWidth, heatmapHeight * units.length, i => getDivergingRgb(heatmapValues[i]));
  context.imageSmoothingEnabled = false;
  units.forEach(({x, y, halfSize, unitIndex}, i) => {
    const bounds = [x - halfSize, y - halfSize, 2 * halfSize, 2 * halfSize];
    const biasSelection = {layerIndex: columnIndex - 1, unitIndex, inputIndex: layerSizes[columnIndex - 1]};
    const isSelected = isSameWeight(biasSelection, selection);
    context.drawImage(spriteSheet, 0, i * heatmapHeight, heatmapWidth, heatmapHeight, ...bounds);
    context.strokeStyle = isSelected ? TEXT_COLOR : MUTED_COLOR;
    context.lineWidth = isSelected ? 3 : 1;
    context.strokeRect(...bounds);
    if (network.inactiveFlags[columnIndex][i]) {
      for (const dx of [-halfSize, halfSize]) {
        drawPolyline(context, [[x - dx, y - halfSize], [x + dx, y + halfSize]], MUTED_COLOR);
      }
    }
    if (columnIndex > 0) clickTargets.units.push({x, y, halfSize, selection: biasSelection});
    const name = getUnitName(dataset, layerSizes, columnIndex, unitIndex);
    if (columnIndex === 0) drawLabel(context, name, x - halfSize - 4, y, "right", x - halfSize - 4);
    if (columnIndex === layerSizes.length - 1) {
      drawLabel(context, name, x + halfSize + 4, y, "left", width - x - halfSize - 4);
    }
  });
}

// Draws the column's title and, if some of its units are not visible, their count.
function drawColumnLabels({context, height}, units, columnIndex, layerSizes) {
  const {x, columnSpacing} = units[0];
  const isWide = columnSpacing > 56;
  drawLabel(context, getColumnTitle(columnIndex, layerSizes, isWide), x, 9);
  if (units.length < layerSizes[columnIndex]) {
    drawLabel(context, isWide ? `${units.length} of ${layerSizes[columnIndex]}` : "…", x, height - 8);
  }
}

function getColumnTitle(columnIndex, layerSizes, isWide) {
  if (columnIndex === 0) return isWide ? "input" : "in";
  if (isWide) return getLayerName(columnIndex - 1, layerSizes);
  return columnIndex === layerSizes.length - 1 ? "out" : `${columnIndex}`;
}

function drawMatrix(matrix, {unitIndex, inputIndex}) {
  const {rowCount, columnCount} = matrixLayout;
  const canvas = getElement("weight-matrix");
  canvas.style.height = `${Math.max(rowCount, Math.min(rowCount * 22, 130))}px`;
  const {context, width, height} = prepareCanvas(canvas);
  // The server sends signed square roots, so the signed square restores a linear color scale.
  const bitmap = createBitmap(columnCount, rowCount, i => getDivergingRgb(matrix[i] * Math.abs(matrix[i])));
  context.imageSmoothingEnabled = false;
  context.drawImage(bitmap, 0, 0, width, height);
  context.strokeStyle = MUTED_COLOR;
  context.lineWidth = 1;
  context.strokeRect(0.5, 0.5, width - 1, height - 1);
  const cellWidth = width / columnCount;
  const cellHeight = height / rowCount;
  context.strokeStyle = TEXT_COLOR;
  context.lineWidth = 2.5;
  context.strokeRect(inputIndex * cellWidth, unitIndex * cellHeight, cellWidth, cellHeight);
}
