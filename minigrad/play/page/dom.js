// DOM and formatting helpers. Strings are only inserted as text nodes, so a name from a table cannot inject markup.

export const getElement = id => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

const renderedJsonByElement = new WeakMap();

// Replaces the children of `parent` with `buildChildren(data)`, but only if `data` has changed since the last call.
// This preserves the focus and the text selection across frames.
export function updateChildren(parent, data, buildChildren) {
  const json = JSON.stringify(data);
  if (renderedJsonByElement.get(parent) === json) return;
  renderedJsonByElement.set(parent, json);
  parent.replaceChildren(...buildChildren(data));
}

// Creates a table element. The header row is omitted if all its cells are empty.
export function createTable(header, rows) {
  const head = createElement("thead");
  if (header.some(Boolean)) {
    head.append(createElement("tr", {}, ...header.map(name => createElement("th", {scope: "col"}, name))));
  }
  const rowElements = rows.map(row => createElement("tr", {}, ...row.map(cell => createElement("td", {}, cell))));
  return createElement("table", {}, head, createElement("tbody", {}, ...rowElements));
}

export const formatInteger = value => value.toLocaleString("en");

// Formats `loss` like Python's "#.4g", which the exported script uses. The server sends NaN and infinity as null.
export function formatLoss(loss) {
  if (loss === null) return "not finite";
  const [mantissa, exponent] = loss.toExponential(3).split("e");
  if (exponent >= -4 && exponent <= 3) return loss.toPrecision(4);
  return `${mantissa}e${exponent[0]}${exponent.slice(1).padStart(2, "0")}`;
}
