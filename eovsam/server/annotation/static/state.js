// The page's state, its change notifications, and selectors that derive values from it.

/** @import { AnnotatedObject, Edit, ImageAnnotations, ImageEntry } from "./types.js" */
/** @import { ImageFingerprint, Project, ProjectClass, VisibleObject } from "./types.js" */
import { buildNameKey, isForOtherImage, listVisibleObjects } from "./annotations.js";
import { resizeMask } from "./masks.js";

/** @typedef {"select" | "add" | "brush" | "erase"} Tool */

/**
 * @typedef {object} HistoryEntry One user action.
 * @property {Edit} [edit] Its change to an image.
 * @property {() => unknown} [undo] Reverts its change to the class list.
 * @property {() => unknown} [redo] Reapplies that change.
 */

/**
 * @typedef {object} State
 * @property {Project | null} project The server's latest description of the project.
 * @property {ImageEntry[]} images
 * @property {string} imageKey The open image, or "" if there is none.
 * @property {{fingerprint: ImageFingerprint, bitmap: ImageBitmap} | null} loadedImage
 * @property {string} loadError Why the open image could not be loaded.
 * @property {ImageAnnotations | null} annotations The open image's, with unsaved edits applied.
 * @property {number} pendingEditCount Unsaved edits of any image.
 * @property {number} failedEditCount Those that the server fails to save.
 * @property {number} pendingTaskCount Actions that wait for the server.
 * @property {AnnotatedObject[] | null} suggestions Null until the model responds for this image.
 * @property {string} suggestionKey The `getSuggestionKey` for which `suggestions` were computed.
 * @property {boolean} isSuggesting
 * @property {number} threshold
 * @property {string} saveError Why edits cannot currently be saved.
 * @property {string} activityText Describes the request in progress.
 * @property {string | null} selectedId
 * @property {string | null} hoveredId
 * @property {string | null} activeClassName The class of new objects. Null lets the model choose.
 * @property {Tool} tool
 * @property {number} brushRadius In screen pixels.
 * @property {string | null} revealedClassName A class whose row is to be scrolled into view.
 * @property {boolean} areMasksHidden
 * @property {HTMLImageElement | null} heatmapImage If set, it is drawn instead of the image.
 * @property {HistoryEntry[]} undoStack
 * @property {HistoryEntry[]} redoStack
 */

/** @type {State} */
export const state = {
  project: null,
  images: [],
  imageKey: "",
  loadedImage: null,
  loadError: "",
  annotations: null,
  pendingEditCount: 0,
  failedEditCount: 0,
  pendingTaskCount: 0,
  suggestions: null,
  suggestionKey: "",
  isSuggesting: false,
  threshold: 0.5,
  saveError: "",
  activityText: "",
  selectedId: null,
  hoveredId: null,
  activeClassName: null,
  tool: "select",
  brushRadius: 14,
  revealedClassName: null,
  areMasksHidden: false,
  heatmapImage: null,
  undoStack: [],
  redoStack: [],
};

/** @type {(() => void)[]} */
const listeners = [];
let isRenderScheduled = false;

/**
 * Register a function to call after the state changes.
 * @param {() => void} listener
 */
export const addStateListener = (listener) => listeners.push(listener);

/**
 * Merge `changes` into the state. Listeners run once per batch of updates, in a microtask.
 * @param {Partial<State>} changes
 */
export function updateState(changes) {
  Object.assign(state, changes);
  if (isRenderScheduled) return;
  isRenderScheduled = true;
  queueMicrotask(() => {
    isRenderScheduled = false;
    for (const listener of listeners) listener();
  });
}

/**
 * Wrap a selector, so that it is recomputed only when the open image's objects may have changed.
 * @template T
 * @param {() => T} selector
 */
function memoizeSelector(selector) {
  /** @type {{inputs: unknown[], value: T} | undefined} */
  let cached;
  return () => {
    const inputs = [state.loadedImage, state.annotations, state.suggestions, state.threshold];
    if (!cached || cached.inputs.some((value, index) => value !== inputs[index])) {
      cached = { inputs, value: selector() };
    }
    return cached.value;
  };
}

/** Return whether the open image's pixels have changed since it was annotated. */
export const hasImageChanged = () =>
  Boolean(
    state.annotations &&
      state.loadedImage &&
      isForOtherImage(state.annotations, state.loadedImage.fingerprint),
  );

/** Return the stored objects at the open image's size, or null if its aspect ratio has changed. */
export const getResizedObjects = memoizeSelector(() => {
  const [size, storedSize] = [state.loadedImage?.fingerprint, state.annotations?.photo];
  if (!size || !storedSize) return null;
  const areaDifference = Math.abs(size.width * storedSize.height - size.height * storedSize.width);
  const roundingTolerance = Math.max(size.width, size.height, storedSize.width, storedSize.height);
  if (areaDifference > roundingTolerance) return null;
  return (state.annotations?.objects ?? []).flatMap((item) => {
    const mask = resizeMask(item.mask, size);
    const originMask = item.origin && resizeMask(item.origin.mask, size);
    const origin = item.origin && originMask && { name: item.origin.name, mask: originMask };
    return mask ? [{ ...item, mask, origin }] : [];
  });
});

/**
 * Return the stored objects that are not deleted, then the suggestions that reach the threshold.
 * @type {() => VisibleObject[]}
 */
export const getVisibleObjects = memoizeSelector(() => {
  const { loadedImage, annotations, suggestions, threshold } = state;
  if (!loadedImage || !annotations) return [];
  if (hasImageChanged()) {
    return listVisibleObjects({ ...annotations, objects: getResizedObjects() ?? [] }, []);
  }
  const confident = (suggestions ?? []).filter((item) => (item.score ?? 0) >= threshold);
  return listVisibleObjects(annotations, confident);
});

/** Return the open image's deleted suggestions. */
export const getDeletedObjects = () =>
  state.annotations?.objects.filter((item) => item.removed) ?? [];

/**
 * Return the visible object with the given id, if any.
 * @param {string | null} id
 */
export const findVisibleObject = (id) => getVisibleObjects().find(({ item }) => item.id === id);

/** Return the selected object, if it is visible. */
export const getSelectedObject = () => findVisibleObject(state.selectedId);

/** Return the project's class list. */
export const getClasses = () => state.project?.classes ?? [];

/** @type {WeakMap<ProjectClass[], Map<string, ProjectClass>>} */
const classLookupCache = new WeakMap();

/**
 * Return the listed class with this name, ignoring case, spaces and hyphens.
 * @param {string} name
 */
export function findClass(name) {
  const classes = getClasses();
  if (!classLookupCache.has(classes)) {
    classLookupCache.set(
      classes,
      new Map(classes.map((entry) => [buildNameKey(entry.name), entry])),
    );
  }
  return classLookupCache.get(classes)?.get(buildNameKey(name));
}

/**
 * Return whether an object of the open image is a few-shot example of its class.
 * @param {AnnotatedObject} item
 */
export function isExample(item) {
  const examples = findClass(item.name)?.examples ?? [];
  return examples.some((example) => example.photo === state.imageKey && example.id === item.id);
}

/** Return a string that changes whenever the open image's predictions may change. */
export function getSuggestionKey() {
  const exampleMasks = state.annotations?.objects.filter(isExample).map(({ mask }) => mask.counts);
  return JSON.stringify([state.imageKey, state.threshold, getClasses(), exampleMasks]);
}

/** Return whether the displayed suggestions are those of the current classes and threshold. */
export const areSuggestionsCurrent = () =>
  Boolean(state.suggestions) && state.suggestionKey === getSuggestionKey();

/** Return the open image's index in `state.images`, or -1. */
export const getImageIndex = () => state.images.findIndex(({ key }) => key === state.imageKey);

/** Return the number of checked images. */
export const countCheckedImages = () =>
  state.images.filter(({ status }) => status === "checked").length;

// It has no greens, browns or grays, which are common in natural images.
const PALETTE = [
  "#ff4fd8",
  "#22d3ff",
  "#9d6bff",
  "#ffe433",
  "#4d84ff",
  "#ff8a1f",
  "#ff4757",
  "#a5fff0",
  "#ffb3d1",
  "#d400ff",
  "#ffc58a",
  "#c4c9ff",
];

/**
 * Return the CSS color of a class, or white if it is not listed.
 * @param {string} name
 */
export function getClassColor(name) {
  const index = findClass(name)?.colour;
  if (index === undefined) return "#ffffff";
  return PALETTE[index] ?? `hsl(${180 + ((index * 148.3) % 240)} 100% ${58 + (index % 3) * 9}%)`;
}
