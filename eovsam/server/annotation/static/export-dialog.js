// The export dialog: it starts a job, polls its progress, and downloads the archive.

/** @import { ExportJob } from "./types.js" */
import { enqueueTask } from "./actions.js";
import { getErrorMessage, sendRequest } from "./api-client.js";
import { createElement, formatCount, getButton, getElement, getTypedElement } from "./dom.js";
import { flushEdits } from "./edit-storage.js";
import { syncProject } from "./project-sync.js";
import { countCheckedImages, state } from "./state.js";

const POLL_INTERVAL_MS = 300;
const dialog = getTypedElement("export-dialog", HTMLDialogElement);
const form = getTypedElement("export-form", HTMLFormElement);
const scopeRadios = /** @type {RadioNodeList} */ (form.elements.namedItem("scope"));
const progressBar = getElement("export-progress");
const warningList = getElement("export-warnings");

/**
 * @param {string} textContent
 * @param {boolean} isWarning
 */
function setStatusText(textContent, isWarning = false) {
  const className = isWarning ? "warning" : "";
  Object.assign(getElement("export-status"), { textContent, className });
}

/** Run an export to completion. Closing the dialog cancels it. */
async function runExport() {
  await flushEdits();
  if (state.pendingEditCount) {
    throw new Error(`Some edits are not saved yet. ${state.saveError}`);
  }
  const payload = {
    ...Object.fromEntries(new FormData(form)),
    image_key: state.imageKey,
    threshold: state.threshold,
  };
  /** @type {ExportJob} */
  let job = await sendRequest("POST", "exports", {}, payload);
  while (job.state === "running") {
    if (!dialog.open) return sendRequest("DELETE", `exports/${job.id}`);
    const { total_image_count: totalCount, processed_image_count: processedCount } = job;
    Object.assign(progressBar, { max: totalCount, value: processedCount });
    setStatusText(`Photo ${Math.min(processedCount + 1, totalCount)} of ${totalCount}…`);
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
    job = await sendRequest("GET", `exports/${job.id}`);
  }
  warningList.replaceChildren(...job.warnings.map((warning) => createElement("li", {}, warning)));
  if (job.state !== "ready") throw new Error(job.error || "The export was stopped.");
  const objectsText = formatCount(job.exported_object_count, "object");
  setStatusText(`Exported ${objectsText} in ${formatCount(job.exported_image_count, "photo")}.`);
  createElement("a", { href: `downloads/${job.id}`, download: "" }).click();
}

/** @param {boolean} isRunning */
function setRunningState(isRunning) {
  progressBar.hidden = !isRunning;
  getButton("export-start").disabled = isRunning;
  getButton("export-close").textContent = isRunning ? "Cancel" : "Close";
}

async function showExportDialog() {
  await flushEdits().then(syncProject);
  const checkedCount = countCheckedImages();
  getElement("checked-count").textContent = formatCount(checkedCount, "photo");
  getTypedElement("export-scope-checked", HTMLInputElement).disabled = !checkedCount;
  scopeRadios.value = checkedCount ? "checked" : "image";
  warningList.replaceChildren();
  setStatusText("");
  dialog.showModal();
}

form.onsubmit = async (event) => {
  event.preventDefault();
  warningList.replaceChildren();
  setStatusText("Starting…");
  setRunningState(true);
  await runExport().catch((error) => setStatusText(getErrorMessage(error), true));
  setRunningState(false);
};
getButton("show-export").onclick = () => enqueueTask(showExportDialog);
getButton("export-close").onclick = () => dialog.close();
