// The entry point. The page sends commands to the server and renders the frames that it receives; it trains nothing.

import {renderLossChart} from "./charts.js";
import {Connection, token} from "./connection.js";
import {formatInteger, getElement, setText} from "./dom.js";
import {addFileListener, downloadFile, parseLink, readAsBase64, renderExportPanel} from "./files.js";
import {renderFindings} from "./findings.js";
import {addFormListeners, renderConfigForm, renderDatasetSummary, renderTableForm} from "./forms.js";
import {addCanvasListeners, renderNetwork} from "./network.js";
import {renderPredictions} from "./predictions.js";
import {addMenuListener, renderWeightPanel} from "./weight.js";

const DEFAULT_DESCRIPTION =
  "Press Play, and change the optimizer or its learning rate during training. Click any weight to see its update.";
const MIN_ALERT_DURATION_MS = 2000;
const BUSY_STATUS_DELAY_MS = 900;
// An edit action always hides the alert, and a view action never does.
const EDIT_ACTIONS = ["updateConfig", "setTableOptions", "uploadTable", "discardTable"];
const VIEW_ACTIONS = ["selectWeight", "setView", "setSpeed"];

// The latest messages from the server. `pendingDataset` becomes `dataset` when its first frame arrives.
let handshake;
let pendingDataset;
let dataset;
let frame;

let isRenderPending = false;
let isPauseButtonShown = false;
let waitStartTime = 0;
let alertTime = 0;
let checkpointStepsAtDragStart = null;
let reportedFailure = "";
let lastAction = "";

// Messages

const MESSAGE_HANDLERS = {
  handshake: handleHandshake,
  dataset: handleDataset,
  frame: handleFrame,
  table: renderTableForm,
  file: downloadFile,
  error: handleError,
};

const connection = new Connection(message => MESSAGE_HANDLERS[message.type](message), handleDisconnect);

function handleHandshake(message) {
  handshake = message;
  localStorage.setItem("token", token);  // for shared links, which omit the token
  getElement("speed").max = handshake.speeds.length - 1;
  if (handshake.isNewSession && frame) {
    if (!dataset.isTable) sendCommand({action: "loadConfig", fields: frame.fields});
    showAlert("The session expired while the connection was lost, so the run has restarted.");
  }
  loadConfigFromUrl();
}

function handleDataset(message) {
  pendingDataset = message;
}

function handleFrame(message) {
  if (dataset !== pendingDataset) renderDatasetSummary(pendingDataset);
  dataset = pendingDataset;
  frame = message;
  waitStartTime = performance.now();
  requestRender();
}

function handleError({text}) {
  showAlert(text);
  if (text.includes("--")) getElement("table-options").open = true;  // the message mentions a parsing option
}

function handleDisconnect(reason) {
  const reconnectingText = "The connection was lost. Reconnecting; is minigrad play still running?";
  setText(getElement("status"), reason ? formatSentence(reason) : reconnectingText);
}

function sendCommand(command) {
  if (frame?.commandCount === connection.commandCount) waitStartTime = performance.now();
  // Clicking a button also submits the focused field. An error from that field must stay visible long enough to read.
  const hasAlertExpired = performance.now() - alertTime > MIN_ALERT_DURATION_MS;
  if (EDIT_ACTIONS.includes(command.action) || (hasAlertExpired && !VIEW_ACTIONS.includes(command.action))) hideAlert();
  lastAction = command.action;
  document.body.dataset.state = "waiting";
  connection.sendCommand(command);
}

// Only common English words are capitalized, because `text` may start with a case-sensitive setting or file name.
function formatSentence(text) {
  const firstWordPattern = /^(an?|the|there|this|in|cannot|that|each|row|no|unknown) /;
  const capitalizedText = text.replace(firstWordPattern, word => word[0].toUpperCase() + word.slice(1));
  return /[.?]$/.test(text) ? capitalizedText : `${capitalizedText}.`;
}

function showAlert(text) {
  alertTime = performance.now();
  getElement("alert").hidden = false;
  getElement("alert-message").textContent = formatSentence(text);
}

function hideAlert() {
  getElement("alert").hidden = true;
}

function updateBusyStatus() {
  if (!connection.isOpen) return;
  const isAwaitingFrame = !frame || frame.isPlaying || frame.commandCount < connection.commandCount;
  const isBusy = isAwaitingFrame && performance.now() - waitStartTime > BUSY_STATUS_DELAY_MS;
  const busyText = ["uploadTable", "setTableOptions"].includes(lastAction)
    ? "Loading the table…"
    : "Working… A new kernel takes a few seconds to compile on first use.";
  setText(getElement("status"), isBusy ? busyText : "");
}

setInterval(updateBusyStatus, 200);

// Rendering

function requestRender() {
  if (isRenderPending || !frame) return;
  isRenderPending = true;
  requestAnimationFrame(() => {
    isRenderPending = false;
    renderFrame();
  });
}

function renderFrame() {
  // A frame that predates the latest command would briefly revert the control that sent it.
  const isUpToDate = frame.commandCount === connection.commandCount;
  if (isUpToDate) {
    renderExperimentInfo();
    renderToolbar();
    renderLossName();
    renderViewOptions();
    renderConfigForm(frame.fields);
    reportNewFailure();
  }
  setText(getElement("current-step"), formatInteger(frame.step));
  renderPredictions(dataset, frame);
  renderLossChart(frame);
  renderFindings(frame);
  renderNetwork(dataset, frame);
  renderWeightPanel(dataset, frame, isUpToDate);
  renderExportPanel(dataset, frame);
  const playbackState = frame.isPlaying ? "playing" : "paused";
  document.body.dataset.state = isUpToDate ? playbackState : "waiting";
}

function renderExperimentInfo() {
  const experimentName = frame.fields.experiment;
  const experiment = handshake.experiments[experimentName];
  const defaultQuestion = dataset.isTable
    ? `Can a network predict “${dataset.targetName}” from your other columns?`
    : "Your own experiment";
  setText(getElement("question"), experiment?.question ?? defaultQuestion);
  setText(getElement("description"), experiment?.description ?? DEFAULT_DESCRIPTION);
  for (const button of getElement("experiments").children) {
    button.ariaCurrent = button.dataset.experiment === experimentName;
  }
}

function renderToolbar() {
  renderPlayButton(frame.isPlaying);
  const speedText = formatSpeed(handshake.speeds[frame.speedIndex]);
  setText(getElement("speed-value"), speedText);
  const speedSlider = getElement("speed");
  speedSlider.value = frame.speedIndex;
  speedSlider.ariaValueText = speedText;
  if (checkpointStepsAtDragStart) return;
  const timelineSlider = getElement("timeline");
  timelineSlider.max = frame.checkpointSteps.length - 1;
  timelineSlider.value = frame.checkpointSteps.indexOf(frame.step);
  timelineSlider.ariaValueText = `step ${frame.step}`;
}

function renderPlayButton(isPlaying) {
  isPauseButtonShown = isPlaying;
  setText(getElement("play"), isPlaying ? "Pause" : "Play");
}

function formatSpeed(stepsPerSecond) {
  if (!stepsPerSecond) return "unlimited";
  return `${formatInteger(stepsPerSecond)} ${stepsPerSecond > 1 ? "steps" : "step"}/s`;
}

function renderLossName() {
  const regressionLossName = dataset.isTable ? "mean squared error of the scaled target" : "mean squared error";
  setText(getElement("loss-name"), dataset.classes.length ? "cross-entropy" : regressionLossName);
}

function renderViewOptions() {
  const trainerSelector = getElement("trainer-selector");
  trainerSelector.hidden = frame.trainers.length < 2;
  trainerSelector.querySelectorAll("label").forEach((label, trainerIndex) => {
    label.control.checked = trainerIndex === frame.trainerIndex;
    setText(label.lastChild, frame.trainers[trainerIndex]?.name ?? "");
  });
  getElement(frame.showsGradients ? "gradients" : "weights").checked = true;
}

function reportNewFailure() {
  const failedTrainers = frame.trainers.filter(trainer => trainer.failure);
  const failure = failedTrainers.map(trainer => `${trainer.name} ${trainer.failure}`).join(". ");
  if (failure && failure !== reportedFailure) {
    showAlert(`${failure}. Earlier steps are preserved: lower the learning rate, and slide back or reset.`);
  }
  reportedFailure = failure;
}

addEventListener("resize", requestRender);

// Controls

const ACTIONS_BY_BUTTON_ID = {
  "step": "step",
  "reset": "reset",
  "export-script": "exportScript",
  "export-model": "exportModel",
  "discard-table": "discardTable",
};
for (const [id, action] of Object.entries(ACTIONS_BY_BUTTON_ID)) getElement(id).onclick = () => sendCommand({action});

getElement("play").onclick = () => {
  const shouldPlay = !isPauseButtonShown;
  renderPlayButton(shouldPlay);
  if (shouldPlay) reportedFailure = "";
  sendCommand({action: shouldPlay ? "play" : "pause"});
};

getElement("speed").oninput = ({target}) => sendCommand({action: "setSpeed", speedIndex: target.valueAsNumber});

getElement("timeline").oninput = ({target}) => {
  // The server may add checkpoints before it receives the command, which would shift the slider's indices.
  checkpointStepsAtDragStart ??= frame.checkpointSteps;
  sendCommand({action: "seek", step: checkpointStepsAtDragStart[target.valueAsNumber]});
};
for (const eventType of ["change", "pointerup", "blur"]) {
  getElement("timeline").addEventListener(eventType, () => {
    checkpointStepsAtDragStart = null;
  });
}

getElement("dismiss").onclick = hideAlert;

for (const button of getElement("experiments").children) {
  button.onclick = () => {
    sendCommand({action: "loadExperiment", name: button.dataset.experiment});
    scrollTo({top: 0});
  };
}

document.querySelector(".view-options").onchange = () => sendCommand({
  action: "setView",
  trainerIndex: Number(document.querySelector("[name=trainer]:checked").value),
  showsGradients: getElement("gradients").checked,
});

const selectWeight = selection => sendCommand({action: "selectWeight", ...selection});
addCanvasListeners(selectWeight);
addMenuListener(selectWeight);
addFormListeners(sendCommand);
addFileListener(uploadTable);

async function uploadTable(file) {
  if (file.size > handshake.maxFileBytes) {
    const sizeText = `${handshake.maxFileBytes / 1e6} MB, but ${file.name} is ${(file.size / 1e6).toFixed(1)} MB`;
    showAlert(`the file size limit is ${sizeText}; use a sample of its rows, or minigrad train`);
    return;
  }
  try {
    sendCommand({action: "uploadTable", name: file.name, content: await readAsBase64(file)});
    scrollTo({top: 0});
  } catch (error) {
    showAlert(`cannot read ${file.name}: ${error.message}`);
  }
}

getElement("copy-link").onclick = async () => {
  getElement("link").select();
  try {
    await navigator.clipboard.writeText(getElement("link").value);
  } catch {
    showAlert("the browser denied access to the clipboard; the link is selected, so you can copy it manually");
    return;
  }
  setText(getElement("copy-link"), "Copied");
  setTimeout(() => setText(getElement("copy-link"), "Copy link"), 1500);
};

getElement("link").onchange = ({target}) => {
  if (target.value.includes("#")) sendCommand({action: "loadConfig", fields: parseLink(target.value.trim())});
  else showAlert("a shared link must contain a # followed by the configuration");
};

// Loads the configuration in the URL's fragment, and removes the fragment so that a reload does not restart the run.
function loadConfigFromUrl() {
  if (!location.hash) return;
  sendCommand({action: "loadConfig", fields: parseLink(location.hash)});
  history.replaceState(null, "", location.search);
}

addEventListener("hashchange", loadConfigFromUrl);
