// The panel of the selected weight: its menus, its values, its history and the optimizer's update equations.

import {renderWeightHistory} from "./charts.js";
import {createElement, createTable, formatInteger, getElement, setText, updateChildren} from "./dom.js";
import {getLayerName, getUnitName} from "./network.js";

// The menu for each property of a weight selection.
const MENUS = {
  layerIndex: getElement("layer-menu"),
  inputIndex: getElement("input-menu"),
  unitIndex: getElement("unit-menu"),
};

// Calls `onSelect` with the new selection whenever the user changes a menu.
export function addMenuListener(onSelect) {
  getElement("weight-selector").addEventListener("change", () => {
    onSelect(Object.fromEntries(Object.entries(MENUS).map(([key, menu]) => [key, menu.selectedIndex])));
  });
}

// `isUpToDate` is false if the frame predates the latest command, in which case the menus keep their selection.
export function renderWeightPanel(dataset, {network: {layerSizes}, selection, weight}, isUpToDate) {
  const getUnitNames = columnIndex => Array.from(
    {length: layerSizes[columnIndex]},
    (_, unitIndex) => getUnitName(dataset, layerSizes, columnIndex, unitIndex),
  );
  const optionLabels = {
    layerIndex: layerSizes.slice(1).map((_, layerIndex) => getLayerName(layerIndex, layerSizes)),
    inputIndex: [...getUnitNames(selection.layerIndex), "bias"],
    unitIndex: getUnitNames(selection.layerIndex + 1),
  };
  for (const [key, menu] of Object.entries(MENUS)) {
    updateChildren(menu, optionLabels[key], labels => labels.map(label => new Option(label)));
    if (isUpToDate && menu.selectedIndex !== selection[key]) menu.selectedIndex = selection[key];
  }
  setText(getElement("weight-title"), `${weight.name} in the next step, number ${formatInteger(weight.step)}`);
  updateChildren(getElement("weight-values"), weight.values, values => values.map(createValueElement));
  updateChildren(getElement("equations"), weight.sections, sections => sections.flatMap(createSectionElements));
  renderWeightHistory(weight.history);
}

function createValueElement([name, value]) {
  return createElement("div", {}, createElement("dt", {}, name), createElement("dd", {}, value));
}

function createSectionElements({title, note, header, rows}) {
  const isEquationTable = header.length === 3 && !header.some(Boolean);
  return [
    createElement("h3", {}, title),
    createElement("p", {className: "note"}, note),
    createTable(header, isEquationTable ? rows.map(createEquationRow) : rows),
  ];
}

// The description goes above the equation, which leaves the full width for the expression.
function createEquationRow([description, variableName, expression]) {
  const descriptionElement = createElement("span", {className: "equation-description"}, description);
  return [createElement("span", {}, descriptionElement, `${variableName} ${expression.replaceAll("\n", "\n  ")}`)];
}
