// Synchronizing the state with the server: the project, the open image and its suggestions.

/** @import { ImageEntry, ImageFingerprint, PredictedObject, Project } from "./types.js" */
import { assignSuggestionIds } from "./annotations.js";
import {
  coalesceCalls,
  getErrorMessage,
  hasStatus,
  isConnectionError,
  sendRequest,
} from "./api-client.js";
import { showNotification } from "./dom.js";
import { editQueue, flushEdits, publishAnnotations, restorePendingEdits } from "./edit-storage.js";
import {
  addStateListener,
  getImageIndex,
  getSuggestionKey,
  hasImageChanged,
  state,
  updateState,
} from "./state.js";

const POLL_INTERVAL_MS = 2000;
let shouldRetry = false; // whether the next poll repeats a failed image or suggestion request
let prefetchedImageKey = "";
let requestedSuggestionKey = "";

/**
 * Request an image's suggestions at the current threshold.
 * @param {string} imageKey
 * @returns {Promise<PredictedObject[]>}
 */
const fetchSuggestions = (imageKey) =>
  sendRequest("POST", "model/suggestions", { image_key: imageKey }, { threshold: state.threshold });

/** Warm the server's cache for the next image while the user annotates this one. */
function prefetchNextImage() {
  const nextImage = state.images[getImageIndex() + 1];
  if (!nextImage || nextImage.key === prefetchedImageKey) return;
  prefetchedImageKey = nextImage.key;
  fetchSuggestions(nextImage.key).catch(() => {});
}

const loadSuggestions = coalesceCalls(async () => {
  await flushEdits(); // the predictions depend on the examples' stored masks
  const { imageKey, loadedImage } = state;
  const suggestionKey = getSuggestionKey();
  if (!loadedImage) return;
  try {
    const predictions = await fetchSuggestions(imageKey);
    if (loadedImage !== state.loadedImage) return;
    const suggestions = assignSuggestionIds(predictions, state.suggestions ?? []);
    updateState({ suggestions, suggestionKey });
    shouldRetry = false;
  } catch (error) {
    if (loadedImage !== state.loadedImage) return;
    shouldRetry = isConnectionError(error) || hasStatus(error, [503]);
    if (!shouldRetry) updateState({ suggestions: null });
    if (!isConnectionError(error)) showNotification(getErrorMessage(error));
  }
});

/** Reload the open image's suggestions if they are outdated, then prefetch the next image's. */
async function refreshSuggestionsIfStale() {
  if (!state.loadedImage || state.annotations?.checked || hasImageChanged()) return;
  if (requestedSuggestionKey === getSuggestionKey()) return;
  requestedSuggestionKey = getSuggestionKey();
  updateState({ isSuggesting: true });
  await loadSuggestions();
  updateState({ isSuggesting: false });
  if (state.suggestions) prefetchNextImage();
}

addStateListener(refreshSuggestionsIfStale);

/**
 * Load an image's preview and annotations, unless the user has since opened another image.
 * @param {string} imageKey
 */
async function loadImage(imageKey) {
  if (imageKey !== state.imageKey) return;
  try {
    const query = { image_key: imageKey };
    /** @type {ImageFingerprint} */
    const fingerprint = await sendRequest("GET", "fingerprint", query);
    const bitmap = await createImageBitmap(await sendRequest("GET", "preview", query));
    await editQueue.refreshAnnotations(imageKey);
    if (imageKey !== state.imageKey) return;
    requestedSuggestionKey = "";
    updateState({ loadedImage: { fingerprint, bitmap }, loadError: "" });
  } catch (error) {
    if (imageKey !== state.imageKey) return;
    shouldRetry = isConnectionError(error);
    updateState({ loadError: getErrorMessage(error) });
  }
}

let lastImageLoad = Promise.resolve();

/**
 * Switch to an image, and load it once earlier loads have finished.
 * @param {string} imageKey
 */
export function openImage(imageKey) {
  history.replaceState(null, "", `?${new URLSearchParams({ photo: imageKey })}`);
  updateState({
    imageKey,
    loadedImage: null,
    suggestions: null,
    loadError: "",
    selectedId: null,
    hoveredId: null,
  });
  requestedSuggestionKey = "";
  publishAnnotations();
  lastImageLoad = lastImageLoad.then(() => loadImage(imageKey));
}

/**
 * Open the previous or next image, if there is one.
 * @param {-1 | 1} offset
 */
export function openAdjacentImage(offset) {
  const image = state.images[getImageIndex() + offset];
  if (image) openImage(image.key);
}

/** Open the image that the URL names, or else the first unchecked one, or else the first. */
function openInitialImage() {
  const requestedKey = new URLSearchParams(location.search).get("photo");
  const requestedImage = state.images.find(({ key }) => key === requestedKey);
  if (requestedKey && !requestedImage) {
    showNotification("The photo that was open is no longer in this folder.");
  }
  const uncheckedImage = state.images.find(({ status }) => status !== "checked");
  openImage((requestedImage ?? uncheckedImage ?? state.images[0]).key);
}

/**
 * Replace the entries that have changed, and append new ones.
 * @param {ImageEntry[]} images
 * @param {ImageEntry[]} changedImages
 */
function mergeImages(images, changedImages) {
  if (!changedImages.length) return images;
  return [...new Map([...images, ...changedImages].map((image) => [image.key, image])).values()];
}

async function fetchUpdates() {
  const previous = state.project;
  const query = previous ? { log_id: previous.log_id, cursor: String(previous.cursor) } : undefined;
  /** @type {Project & {images: ImageEntry[]}} */
  const { images, ...project } = await sendRequest("GET", "project", query);
  const isIncremental = project.log_id === previous?.log_id;
  updateState({ project, images: isIncremental ? mergeImages(state.images, images) : images });
  if (!previous) {
    updateState({ threshold: project.threshold ?? project.default_threshold });
    await restorePendingEdits();
  }
  for (const warning of project.warnings) {
    if (!previous?.warnings.includes(warning)) showNotification(warning);
  }
  if (!project.classes.some(({ name }) => name === state.activeClassName)) {
    updateState({ activeClassName: null });
  }
  if (!state.pendingEditCount) updateState({ saveError: "" });
  await flushEdits();

  const { imageKey } = state;
  if (state.images.length && getImageIndex() < 0) return openInitialImage();
  if (state.loadError && shouldRetry) return openImage(imageKey);
  if (state.loadedImage && images.some(({ key }) => key === imageKey)) {
    await editQueue.refreshAnnotations(imageKey);
  }
  if (shouldRetry) {
    requestedSuggestionKey = "";
    refreshSuggestionsIfStale();
  }
}

/** Save the pending edits, and fetch other users' changes. */
export const syncProject = coalesceCalls(() =>
  fetchUpdates().catch((error) => updateState({ saveError: getErrorMessage(error) })),
);

/** Synchronize periodically. A hidden tab does so only for its first load and unsaved edits. */
export async function pollServer() {
  if (!document.hidden || state.pendingEditCount || !state.project) await syncProject();
  setTimeout(pollServer, POLL_INTERVAL_MS);
}
