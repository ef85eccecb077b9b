// User actions on objects and classes, with undo and redo.
// Each action reads the open image and the selection synchronously, when the input arrives.

/** @import { HistoryEntry } from "./state.js" */
/** @import { AnnotatedObject, Box, BrushStroke, Edit, ImageFingerprint } from "./types.js" */
/** @import { NamedMask, ObjectChange, Point, RleMask } from "./types.js" */
import {
  buildAcceptances,
  buildCorrection,
  buildDeletion,
  buildInsertion,
  ConflictError,
  invertEdit,
} from "./annotations.js";
import { getErrorMessage, sendRequest } from "./api-client.js";
import { showNotification } from "./dom.js";
import { editQueue, flushEdits } from "./edit-storage.js";
import { computeOverlap, paintStroke } from "./masks.js";
import { openImage, syncProject } from "./project-sync.js";
import {
  areSuggestionsCurrent,
  findClass,
  findVisibleObject,
  getClasses,
  getDeletedObjects,
  getImageIndex,
  getResizedObjects,
  getSelectedObject,
  getVisibleObjects,
  hasImageChanged,
  isExample,
  state,
  updateState,
} from "./state.js";

/** @typedef {{imageKey: string, photo: ImageFingerprint}} EditTarget */

const MAX_UNDO_STEPS = 200;
const DUPLICATE_IOU_THRESHOLD = 0.9;
/** @type {Promise<unknown>} */
let lastTask = Promise.resolve();

/** @param {unknown} error */
const reportError = (error) => showNotification(getErrorMessage(error));

/**
 * Run a task that waits for the server, after all earlier ones. An error becomes a notification.
 * @param {() => unknown} task
 */
export function enqueueTask(task) {
  updateState({ pendingTaskCount: state.pendingTaskCount + 1 });
  lastTask = lastTask
    .then(task)
    .catch(reportError)
    .finally(() => updateState({ pendingTaskCount: state.pendingTaskCount - 1 }));
}

/**
 * Wrap a handler that edits the open image. It runs at once, if the image can be edited.
 * @template {unknown[]} Args
 * @param {(target: EditTarget, ...args: Args) => unknown} handler
 * @returns {(...args: Args) => void}
 */
function createEditAction(handler) {
  return (...args) => {
    if (!state.loadedImage) return;
    if (hasImageChanged()) return showNotification("First keep or remove this photo's old masks.");
    handler({ imageKey: state.imageKey, photo: state.loadedImage.fingerprint }, ...args);
  };
}

/**
 * Show `activityText` in the status bar until `promise` settles, and return its result.
 * @template T
 * @param {string} activityText
 * @param {Promise<T>} promise
 */
export async function trackActivity(activityText, promise) {
  updateState({ activityText });
  try {
    return await promise;
  } finally {
    updateState({ activityText: "" });
  }
}

/** @param {HistoryEntry} entry */
function pushHistory(entry) {
  updateState({ undoStack: [...state.undoStack, entry].slice(-MAX_UNDO_STEPS), redoStack: [] });
}

/**
 * Queue and send an edit.
 * @param {Edit} edit
 */
function saveEdit(edit) {
  editQueue.enqueue(edit);
  flushEdits().then(syncProject);
}

/**
 * Apply changes as one undoable edit.
 * @param {EditTarget} target
 * @param {ObjectChange[]} changes
 * @param {Partial<Edit>} fields Overrides the edit's other fields.
 * @returns {HistoryEntry}
 */
function commitChanges({ imageKey, photo }, changes, fields = {}) {
  const edit = { ...editQueue.createEdit(imageKey, photo, changes), ...fields };
  const entry = { edit };
  pushHistory(entry);
  saveEdit(edit);
  return entry;
}

/**
 * Move the top entry of one history stack to the other, and apply it in that direction.
 * @param {"undo" | "redo"} direction
 */
async function stepHistory(direction) {
  const isUndo = direction === "undo";
  const [source, destination] = /** @type {("undoStack" | "redoStack")[]} */ (
    isUndo ? ["undoStack", "redoStack"] : ["redoStack", "undoStack"]
  );
  const entry = state[source].at(-1);
  if (!entry) return;
  if (!entry.edit) await entry[direction]?.(); // if this fails, the entry stays for another try
  updateState({ [source]: state[source].filter((other) => other !== entry) });
  if (entry.edit) saveEdit(isUndo ? invertEdit(entry.edit) : entry.edit);
  updateState({ [destination]: [...state[destination], entry] });
  if (entry.edit && entry.edit.imageKey !== state.imageKey) openImage(entry.edit.imageKey);
  if (entry.edit) await entry[direction]?.();
}

/** Revert the latest action, once the server has responded to earlier ones. */
export const undoAction = () => enqueueTask(() => stepHistory("undo"));

/** Reapply the latest reverted action. */
export const redoAction = () => enqueueTask(() => stepHistory("redo"));

/**
 * Store a new object, and select it if its image is still open.
 * @param {EditTarget} target
 * @param {NamedMask} namedMask
 */
function commitNewObject(target, namedMask) {
  const change = buildInsertion(namedMask);
  commitChanges(target, [change]);
  if (target.imageKey === state.imageKey) updateState({ selectedId: change.after.item.id });
}

/** Delete an object, by default the selected one. */
export const deleteObject = createEditAction(
  (target, /** @type {string | null} */ id = state.selectedId) => {
    const object = findVisibleObject(id);
    if (object) commitChanges(target, [buildDeletion(object)]);
  },
);

/** Restore all deleted suggestions of the open image. */
export const restoreDeletedObjects = createEditAction((target) => {
  const changes = getDeletedObjects().map((item) => ({
    before: { item, isStored: true },
    after: { item: { ...item, removed: false }, isStored: true },
  }));
  commitChanges(target, changes);
});

/**
 * Add one class to the list.
 * @param {string} name
 */
export async function listClass(name) {
  await sendRequest("POST", "classes", {}, { text: name, is_single_name: true });
  await syncProject();
  updateState({ revealedClassName: name });
}

/**
 * Remove a class that an undone action added, unless it has since gained examples.
 * @param {string} name
 */
async function unlistClass(name) {
  await flushEdits().then(syncProject);
  const entry = findClass(name);
  if (!entry || entry.examples.length) return;
  await sendRequest("DELETE", "classes", { name: entry.name }).then(syncProject);
}

/** Change the class of an object, by default the selected one. A new class is listed. */
export const renameObject = createEditAction(
  (target, /** @type {string} */ text, /** @type {string | null} */ id = state.selectedId) => {
    const object = findVisibleObject(id);
    const name = findClass(text)?.name ?? text.trim();
    if (!object || !name || name === object.item.name) return;
    if (isExample(object.item)) showNotification(`This example now teaches “${name}”.`);
    const entry = commitChanges(target, [buildCorrection(object, { name })]);
    if (findClass(name)) return;
    entry.undo = () => unlistClass(name);
    entry.redo = () => listClass(name);
    enqueueTask(entry.redo);
  },
);

/**
 * Run the model on a prompt.
 * @param {"select" | "refine"} route
 * @param {string} imageKey
 * @param {object} payload
 */
function sendPrompt(route, imageKey, payload) {
  const response = sendRequest("POST", `model/${route}`, { image_key: imageKey }, payload);
  return trackActivity("Finding the object…", response);
}

/**
 * Return the stored objects of any loaded image, except the deleted ones.
 * @param {string} imageKey
 */
const getStoredObjects = (imageKey) =>
  editQueue.getAnnotations(imageKey)?.objects.filter((item) => !item.removed) ?? [];

/** Add the object at a point or in a box. */
export const addObject = createEditAction(
  (target, /** @type {{points?: Point[], box?: Box}} */ prompt) => {
    const payload = { ...prompt, name: state.activeClassName, threshold: state.threshold };
    enqueueTask(async () => {
      await flushEdits();
      /** @type {NamedMask | null} */
      const found = await sendPrompt("select", target.imageKey, payload);
      if (!found) return showNotification("Nothing was found there. Try a box, or the brush.");
      const duplicate = getStoredObjects(target.imageKey).find(
        ({ mask }) => computeOverlap(mask, found.mask).iou > DUPLICATE_IOU_THRESHOLD,
      );
      if (!duplicate) return commitNewObject(target, found);
      if (target.imageKey === state.imageKey) updateState({ selectedId: duplicate.id });
      showNotification("That object is labelled already.");
    });
  },
);

/** Add the region at a point to the selected object, or remove it. */
export const refineSelectedObject = createEditAction(
  (target, /** @type {Point} */ point, /** @type {boolean} */ isPositive) => {
    const selected = getSelectedObject();
    if (!selected) {
      return showNotification("Select an object first, or click without a key to add one.");
    }
    const getLatestVersion = () => {
      const { objects = [] } = editQueue.getAnnotations(target.imageKey) ?? {};
      const item = objects.find(({ id }) => id === selected.item.id);
      return item && !item.removed ? { item, isStored: true } : selected;
    };
    enqueueTask(async () => {
      const { mask } = getLatestVersion().item; // includes the result of the previous click
      const payload = { mask, point, is_positive: isPositive };
      /** @type {RleMask} */
      const refinedMask = await sendPrompt("refine", target.imageKey, payload);
      const object = getLatestVersion();
      const wasDeleted = editQueue
        .getAnnotations(target.imageKey)
        ?.objects.some(({ id, removed }) => id === selected.item.id && removed);
      if (wasDeleted || (object === selected && selected.isStored)) return;
      if (object.item.mask.counts !== mask.counts) {
        throw new ConflictError("The object changed in the meantime. Click again.");
      }
      commitChanges(target, [buildCorrection(object, { mask: refinedMask })]);
    });
  },
);

/** Apply a brush stroke to the selected object, or start a new object with it. */
export const applyStroke = createEditAction((target, /** @type {BrushStroke} */ stroke) => {
  const object = getSelectedObject();
  if (stroke.isEraser && !object) return showNotification("Select the object to erase from.");
  const mask = paintStroke(object?.item.mask, stroke, target.photo);
  if (mask?.counts === object?.item.mask.counts) return;
  if (object) {
    commitChanges(target, [mask ? buildCorrection(object, { mask }) : buildDeletion(object)]);
  } else if (mask) {
    commitNewObject(target, { name: state.activeClassName ?? "object", mask });
  }
});

/** Toggle whether the selected object is a few-shot example of its class. */
export const toggleExample = createEditAction((target) => {
  const object = getSelectedObject();
  if (!object) return;
  if (!state.project?.is_interactive) {
    return showNotification("This model cannot learn from examples.");
  }
  const { name, id } = object.item;
  const [shouldAdd, wasListed] = [!isExample(object.item), Boolean(findClass(name))];
  /** @param {boolean} isAdded */
  async function updateExample(isAdded) {
    await flushEdits();
    const example = { photo: target.imageKey, id };
    await sendRequest("POST", "examples", {}, { name, example, is_example: isAdded });
    await (isAdded || wasListed ? syncProject() : unlistClass(name));
  }
  const handlers = { undo: () => updateExample(!shouldAdd), redo: () => updateExample(shouldAdd) };
  const entry = object.isStored ? null : commitChanges(target, buildAcceptances([object]));
  enqueueTask(async () => {
    await handlers.redo();
    if (entry) Object.assign(entry, handlers);
    else pushHistory(handlers);
  });
});

/**
 * Add comma-separated classes.
 * @param {string} text
 * @param {() => void} onAdded Called once the server has accepted them.
 */
export const addClasses = (text, onAdded = () => {}) =>
  enqueueTask(async () => {
    /** @type {string[]} */
    const names = await sendRequest("POST", "classes", {}, { text });
    onAdded();
    await syncProject();
    updateState({ revealedClassName: names.at(-1) ?? null });
  });

/**
 * Remove a class from the list. Its stored objects remain.
 * @param {string} name
 */
export const removeClass = (name) =>
  enqueueTask(async () => {
    const entry = findClass(name);
    if (!entry) return;
    const index = String(getClasses().indexOf(entry));
    const undo = () => sendRequest("PUT", "classes", { index }, entry).then(syncProject);
    const redo = () => sendRequest("DELETE", "classes", { name }).then(syncProject);
    await redo();
    pushHistory({ undo, redo });
  });

/** Store the displayed suggestions, mark the image as checked, and open the next unchecked one. */
export const markImageChecked = createEditAction((target) => {
  if (!state.annotations?.checked) {
    if (state.pendingTaskCount || !areSuggestionsCurrent()) {
      return showNotification("The masks are not ready yet. Check the photo once they appear.");
    }
    if (state.areMasksHidden) {
      updateState({ areMasksHidden: false });
      return showNotification("The masks were hidden. Press Enter again to check them.");
    }
    commitChanges(target, buildAcceptances(getVisibleObjects()), { checked: true });
  }
  const index = getImageIndex();
  const otherImages = [...state.images.slice(index + 1), ...state.images.slice(0, index)];
  const nextImage = otherImages.find(({ status }) => status !== "checked");
  if (nextImage) openImage(nextImage.key);
});

/** Clear the open image's `checked` flag, which resumes suggestions. */
export const reopenImage = createEditAction((target) => {
  if (state.annotations?.checked) commitChanges(target, [], { checked: false });
});

/**
 * Adopt the open image after its pixels have changed.
 * @param {boolean} shouldKeepMasks Whether to resize the stored masks, or else to remove them.
 */
export function adoptChangedImage(shouldKeepMasks) {
  const { imageKey, loadedImage, annotations } = state;
  if (!loadedImage || !annotations?.photo || !hasImageChanged()) return;
  /** @type {AnnotatedObject[]} */
  const keptObjects = (shouldKeepMasks && getResizedObjects()) || [];
  const changes = annotations.objects.map((item) => {
    const resized = keptObjects.find(({ id }) => id === item.id);
    const after = resized ? { item: resized, isStored: true } : null;
    return { before: { item, isStored: true }, after };
  });
  commitChanges({ imageKey, photo: loadedImage.fingerprint }, changes, {
    photoBefore: annotations.photo,
    checked: annotations.checked && !shouldKeepMasks ? false : null,
  });
}
