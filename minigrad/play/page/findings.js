// The diagnostics panel: each trainer's findings from `explain.watch`, and its failure if it has stopped.

import {createElement, formatInteger, getElement, setText, updateChildren} from "./dom.js";

const isExpandedById = new Map();  // only for the findings that the user has expanded or collapsed

getElement("first-finding").onclick = () => getElement("diagnosis-panel").focus();

export function renderFindings({trainers}) {
  const entries = trainers.map(({name, report, failure}) => ({name: trainers.length > 1 ? name : "", report, failure}));
  const container = getElement("findings");
  const focusedId = container.contains(document.activeElement) ? document.activeElement.id : "";
  updateChildren(container, entries, () => entries.map(createReportElement));
  if (focusedId) getElement(focusedId)?.focus({preventScroll: true});

  // The panel may be outside the viewport, so the header also shows the first finding, which is the likeliest cause.
  const [firstTitle] = entries.flatMap(({name, report}) => {
    const findings = report?.findings ?? [];
    return findings.map(finding => name ? `${name}: ${finding.title}` : finding.title);
  });
  getElement("first-finding").hidden = !firstTitle;
  setText(getElement("first-finding"), firstTitle ?? "");
}

function createReportElement({name, report, failure}, trainerIndex) {
  const element = createElement("div");
  if (name) element.append(createElement("h3", {}, name));
  if (failure) element.append(createElement("p", {className: "failure"}, `Training ${failure}.`));
  element.append(createElement("p", {className: "note"}, summarizeReport(report)));
  report?.findings.forEach((finding, findingIndex) => {
    element.append(createFindingElement(finding, `finding-${trainerIndex}-${finding.kind}`, findingIndex === 0));
  });
  return element;
}

function summarizeReport(report) {
  if (!report) return "Checks for common training problems run periodically, starting at step 30.";
  return `${report.findings.length ? "Up to" : "No problems found up to"} step ${formatInteger(report.step)}.`;
}

function createFindingElement({title, evidence, suggestion}, id, isExpandedByDefault) {
  const details = createElement("details", {open: isExpandedById.get(id) ?? isExpandedByDefault});
  details.append(
    createElement("summary", {id, onclick: () => isExpandedById.set(id, !details.open)}, title),
    createElement("p", {}, evidence),
    createElement("p", {}, createElement("b", {}, "Suggestion: "), suggestion),
  );
  return details;
}
