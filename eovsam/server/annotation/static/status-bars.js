// The header, the footer, and the placeholder that the viewport shows when it has no image.

import {
  adoptChangedImage,
  markImageChecked,
  redoAction,
  reopenImage,
  undoAction,
} from "./actions.js";
import { formatCount, getButton, getElement } from "./dom.js";
import { discardFailedEdits } from "./edit-storage.js";
import { openAdjacentImage } from "./project-sync.js";
import {
  addStateListener,
  countCheckedImages,
  getClasses,
  getImageIndex,
  getResizedObjects,
  getSelectedObject,
  hasImageChanged,
  state,
} from "./state.js";

/** Return the usage hint for the current tool and selection. */
function getHintText() {
  if (!state.loadedImage) return "";
  const target = state.activeClassName ? `“${state.activeClassName}”` : "an object";
  const hasSelection = Boolean(getSelectedObject());
  const refineHint = "Shift-click extends it; right-click trims it.";
  switch (state.tool) {
    case "add":
      return `Click or drag to add ${target}.${hasSelection ? ` ${refineHint}` : ""}`;
    case "brush":
      return hasSelection
        ? "Paint onto the selected object. Esc starts a new one."
        : `Paint ${target}.`;
    case "erase":
      return hasSelection ? "Erase from the selected object." : "Select an object to erase from.";
  }
  if (countCheckedImages() === state.images.length) {
    return "Every photo is checked, and ready to export.";
  }
  if (hasSelection) return `Del deletes it. R renames it. ${refineHint}`;
  return getClasses().length
    ? "Click a mask to correct it. Scroll to zoom."
    : "Type what to find, under Classes.";
}

/** Return the placeholder's title and text, or null to hide it. */
function getPlaceholderContent() {
  if (!state.project) {
    return state.saveError ? { title: "Cannot open the project", text: state.saveError } : null;
  }
  if (state.loadError) return { title: "Cannot show this photo", text: state.loadError };
  if (state.imageKey) return null;
  return {
    title: "Drop photos here",
    text: `They are copied into ${state.project.directory_name}, and your labels are kept beside them.`,
  };
}

function getSaveStatusText() {
  const pendingCount = state.pendingEditCount;
  if (state.saveError) {
    return pendingCount ? `${formatCount(pendingCount, "edit")} not saved yet` : "Offline";
  }
  return pendingCount ? "Saving…" : state.project ? "Saved" : "";
}

function getActivityText() {
  if (state.imageKey && !state.loadedImage && !state.loadError) return "Opening…";
  return state.activityText || (state.isSuggesting ? "Finding objects…" : "");
}

function renderHeader() {
  const imageIndex = getImageIndex();
  const imageCount = state.images.length;
  const imageName = state.images[imageIndex]?.name ?? "";
  const isChecked = Boolean(state.annotations?.checked);
  document.title = imageName ? `${imageName} · eovsam` : "eovsam";
  getElement("image-name").textContent = imageName;
  getElement("image-position").textContent = `${imageIndex + 1} / ${imageCount}`;
  getButton("previous-image").disabled = imageIndex < 1;
  getButton("next-image").disabled = imageIndex + 1 >= imageCount;
  getButton("undo").disabled = !state.undoStack.length;
  getButton("redo").disabled = !state.redoStack.length;
  getButton("show-export").disabled = !state.imageKey;
  getButton("reopen").hidden = !isChecked;
  Object.assign(getButton("mark-checked"), { hidden: isChecked, disabled: !state.suggestions });
  getButton("discard-edits").hidden = !state.failedEditCount;
  Object.assign(getElement("save-status"), {
    textContent: getSaveStatusText(),
    className: state.saveError ? "warning" : "",
  });
}

function renderFooter() {
  const warningText = state.saveError && `${state.saveError} Edits wait in this browser.`;
  Object.assign(getElement("hint"), {
    textContent: warningText || getHintText(),
    className: warningText ? "warning" : "",
  });
  const activityText = getActivityText();
  const fingerprint = state.loadedImage?.fingerprint;
  const sizeText = fingerprint ? `${fingerprint.width} × ${fingerprint.height}` : "";
  Object.assign(getElement("activity"), {
    textContent: activityText || sizeText,
    className: activityText ? "busy" : "",
  });
}

function renderPlaceholder() {
  const content = getPlaceholderContent();
  getElement("placeholder").hidden = !content;
  getElement("placeholder-title").textContent = content?.title ?? "";
  getElement("placeholder-text").textContent = content?.text ?? "";
  getElement("upload-buttons").hidden = Boolean(state.imageKey) || !state.project;
}

function renderChangedBanner() {
  getElement("changed-banner").hidden = !hasImageChanged();
  if (!hasImageChanged()) return;
  const canKeepMasks = Boolean(getResizedObjects());
  getButton("keep-masks").hidden = !canKeepMasks;
  getElement("changed-text").textContent = canKeepMasks
    ? "This photo has changed since it was labelled. Do the masks still fit?"
    : "This photo was rotated or cropped since it was labelled. Restore the file to get its masks back.";
}

getButton("previous-image").onclick = () => openAdjacentImage(-1);
getButton("next-image").onclick = () => openAdjacentImage(1);
getButton("undo").onclick = () => undoAction();
getButton("redo").onclick = () => redoAction();
getButton("reopen").onclick = () => reopenImage();
getButton("mark-checked").onclick = () => markImageChecked();
getButton("discard-edits").onclick = discardFailedEdits;
getButton("keep-masks").onclick = () => adoptChangedImage(true);
getButton("remove-masks").onclick = () => adoptChangedImage(false);

addStateListener(renderHeader);
addStateListener(renderFooter);
addStateListener(renderPlaceholder);
addStateListener(renderChangedBanner);
