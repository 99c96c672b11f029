// Import and export: table uploads, downloads and shared links.

import {createElement, getElement, setText, updateChildren} from "./dom.js";

let renderedLink;

// Calls `onFile` with each file that the user selects or drops on the page.
export function addFileListener(onFile) {
  getElement("file-input").addEventListener("change", ({target}) => {
    if (target.files.length) onFile(target.files[0]);
    target.value = "";  // so that selecting the same file again, after editing it, fires another event
  });
  for (const eventType of ["dragover", "dragleave", "drop"]) {
    addEventListener(eventType, event => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dragging", eventType === "dragover");
      if (eventType === "drop") onFile(event.dataTransfer.files[0]);
    });
  }
}

export function readAsBase64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => {
      // The data URL of an empty file may have no comma.
      const commaIndex = reader.result.lastIndexOf(",");
      resolve(commaIndex < 0 ? "" : reader.result.slice(commaIndex + 1));
    };
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

// Saves the base64 string `content` as a file.
export function downloadFile({name, content}) {
  const bytes = Uint8Array.from(atob(content), character => character.charCodeAt(0));
  const url = URL.createObjectURL(new Blob([bytes]));
  createElement("a", {href: url, download: name}).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

// Returns the configuration fields in the fragment of `link`.
export function parseLink(link) {
  const fragment = link.slice(link.indexOf("#") + 1);
  return Object.fromEntries(new URLSearchParams(fragment));
}

export function renderExportPanel(dataset, {fields, trainers, trainerIndex, modelStatement}) {
  const link = dataset.isTable ? "" : `${location.origin}/#${new URLSearchParams(fields)}`;
  const linkInput = getElement("link");
  if (link !== renderedLink || document.activeElement !== linkInput) {
    linkInput.value = link;
    renderedLink = link;
  }
  getElement("copy-link").disabled = !link;
  setText(getElement("export-trainer-name"), trainers.length > 1 ? `the run of ${trainers[trainerIndex].name}` : "");
  const usageCode = dataset.isTable
    ? "minigrad predict model.safetensors new_rows.csv"
    : `${modelStatement}; mg.load("model.safetensors", model)`;
  const createNote = () => ["Use the model with ", createElement("code", {}, usageCode)];
  updateChildren(getElement("model-note"), usageCode, createNote);
}
