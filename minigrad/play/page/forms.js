// The configuration form and the table form. The server stores and validates their values; the fields mirror them.

import {createElement, formatInteger, getElement, setText, updateChildren} from "./dom.js";

const configForm = getElement("config-form");
const tableForm = getElement("table-form");
let renderedFields = {};

// Calls `sendCommand` whenever the user changes a field of either form.
export function addFormListeners(sendCommand) {
  for (const form of [configForm, tableForm]) form.addEventListener("submit", event => event.preventDefault());
  configForm.addEventListener("input", ({target}) => {
    if (target.type === "range") syncLearningRateInput(target);
  });
  configForm.addEventListener("change", ({target}) => {
    const input = target.type === "range" ? syncLearningRateInput(target) : target;
    delete renderedFields[input.name];  // so that the next frame reverts the field if the server rejects the value
    sendCommand({action: "updateConfig", fields: {[input.name]: getFieldText(input)}});
  });
  tableForm.addEventListener("change", ({target}) => {
    if (target.name) sendCommand({action: "setTableOptions", fields: {[target.name]: getFieldText(target)}});
  });
}

// Copies the learning rate from the log-scale `slider` to its text input, and returns that input.
function syncLearningRateInput(slider) {
  const input = slider.parentElement.querySelector("[name]");
  input.value = Number((10 ** slider.value).toPrecision(2));
  return input;
}

function getFieldText(input) {
  if (input.type !== "checkbox") return input.value;
  return input.checked ? "True" : "False";
}

function setFieldText(input, text) {
  if (!input) return;
  if (input.type === "checkbox") input.checked = text === "True";
  else input.value = text;
}

export function renderConfigForm(fields) {
  for (const group of configForm.querySelectorAll("[data-prefix]")) renderHyperparameters(group, fields);
  // Only changed values are written, so that a frame does not overwrite what the user is typing.
  for (const [name, text] of Object.entries(fields)) {
    if (text !== renderedFields[name]) setFieldText(configForm.elements[name], text);
  }
  renderedFields = {...fields};
  const isSynthetic = "synthetic" in (configForm.elements.data.selectedOptions[0]?.dataset ?? {});
  for (const name of ["points", "noise"]) configForm.elements[name].parentElement.hidden = !isSynthetic;
}

function renderHyperparameters(group, fields) {
  const {prefix} = group.dataset;
  const lrName = `${prefix}.lr`;
  const otherNames = Object.keys(fields).filter(name => name.startsWith(`${prefix}.`) && name !== lrName);
  group.hidden = !fields[prefix];
  group.querySelector(".learning-rate").hidden = !(lrName in fields);
  group.querySelector("details").hidden = !otherNames.length;
  const createFields = () => otherNames.map(name => createHyperparameterField(name, fields[name]));
  updateChildren(group.querySelector(".fields"), [fields[prefix], otherNames], createFields);
  if (fields[lrName] !== renderedFields[lrName]) {
    const slider = group.querySelector("[type=range]");
    slider.value = Math.log10(fields[lrName] || 1);
    slider.ariaValueText = fields[lrName];
  }
}

function createHyperparameterField(name, text) {
  const input = createElement("input", {name});
  if (["True", "False"].includes(text)) input.type = "checkbox";
  setFieldText(input, text);
  return createElement("label", {}, name.split(".")[1], input);
}

export function renderTableForm({name, columns, fields, activeName, isRejected}) {
  tableForm.classList.toggle("rejected", Boolean(isRejected));
  if (name === null) return;
  const discardButton = getElement("discard-table");
  discardButton.hidden = !isRejected;
  discardButton.textContent = activeName ? `Revert to ${activeName}` : "Discard this file";
  setText(getElement("table-name"), name);
  const tableOption = getElement("table-option");
  tableOption.hidden = !activeName;
  tableOption.disabled = !activeName;
  tableOption.textContent = activeName;
  updateChildren(tableForm.elements.target, columns, () => columns.map(([value, text]) => new Option(text, value)));
  for (const [fieldName, text] of Object.entries(fields)) tableForm.elements[fieldName].value = text;
}

export function renderDatasetSummary({trainingRowCount, testRowCount, columnSummaries = [], warnings = [], isTable}) {
  const rowCountText = `${formatInteger(trainingRowCount)} training rows, ${formatInteger(testRowCount)} test rows`;
  setText(getElement("row-counts"), rowCountText);
  tableForm.classList.toggle("active", isTable);
  const warningElements = warnings.map(warning => createElement("p", {}, warning));
  const summaryElements = columnSummaries.map(([columnName, summary]) => {
    const nameElement = createElement("b", {}, createElement("bdi", {}, columnName));
    return createElement("p", {}, nameElement, `: ${summary}`);
  });
  const details = getElement("column-summaries");
  details.hidden = !isTable;
  details.querySelector("div").replaceChildren(...warningElements, ...summaryElements);
}
