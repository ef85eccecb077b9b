// The page's edit queue, connected to the server and mirrored in `localStorage` across reloads.

/** @import { AnnotatedObject, Edit, ImageFingerprint } from "./types.js" */
import {
  coalesceCalls,
  getErrorMessage,
  hasStatus,
  isRetryable,
  sendRequest,
} from "./api-client.js";
import { showNotification } from "./dom.js";
import { EditQueue } from "./edit-queue.js";
import { state, updateState } from "./state.js";

/**
 * @typedef {object} Format1Entry An unsaved edit, as the page stored it before format 2.
 * @property {string} key
 * @property {{photo: ImageFingerprint, checked: boolean | null,
 *   changes: {before: AnnotatedObject | null, after: AnnotatedObject | null}[]}} edit
 */

const getStoragePrefix = () => `eovsam-edit:${state.project?.id}:`;
/** @type {Map<string, string>} By edit id. An edit is missing if the storage quota was exceeded. */
const storageKeys = new Map();
let lastTimestamp = 0;

export const editQueue = new EditQueue({
  loadAnnotations: (imageKey) => sendRequest("GET", "annotations", { image_key: imageKey }),
  saveUpdate: (imageKey, update) =>
    sendRequest("PUT", "annotations", { image_key: imageKey }, update),
  classifyError(error) {
    if (hasStatus(error, [0, 401, 412])) return "offline";
    return isRetryable(error) ? "retry" : "reject";
  },
  onEnqueued(edit) {
    lastTimestamp = Math.max(Date.now(), lastTimestamp + 1); // storage keys sort in edit order
    const storageKey = `${getStoragePrefix()}${lastTimestamp}:${edit.id}`;
    try {
      localStorage.setItem(storageKey, JSON.stringify({ format: 2, edit }));
      storageKeys.set(edit.id, storageKey);
    } catch {
      // The edit stays in memory, and `beforeunload` warns about it.
    }
  },
  onDequeued({ id }) {
    localStorage.removeItem(storageKeys.get(id) ?? "");
    storageKeys.delete(id);
  },
  onRejected({ imageKey }, error) {
    const imageName = state.images.find(({ key }) => key === imageKey)?.name ?? imageKey;
    showNotification(`${imageName}: ${getErrorMessage(error)}`);
  },
  onChanged: () => publishAnnotations(),
});

/** Copy the open image's annotations and the queue's counts to the state. */
export function publishAnnotations() {
  updateState({
    annotations: editQueue.getAnnotations(state.imageKey) ?? null,
    pendingEditCount: editQueue.pendingEdits.length,
    failedEditCount: editQueue.failedEdits.size,
  });
}

/**
 * Convert an edit that was stored before format 2. It is bound to the current revision.
 * @param {string} storageKey
 * @param {Format1Entry} entry
 * @returns {Promise<Edit>}
 */
async function migrateEntry(storageKey, { key, edit }) {
  await editQueue.refreshAnnotations(key).catch(() => {}); // saving the edit reports the error
  const changes = edit.changes.map(({ before, after }) => ({
    before: before && { item: before, isStored: true },
    after: after && { item: after, isStored: true },
  }));
  const id = `format1-${storageKey.split(":").at(-1)}`;
  return { ...editQueue.createEdit(key, edit.photo, changes, edit.checked), id };
}

/** Queue the edits that an earlier page load could not save. */
export async function restorePendingEdits() {
  const entries = Object.entries(localStorage)
    .filter(([storageKey]) => storageKey.startsWith(getStoragePrefix()))
    .sort(([a], [b]) => (a < b ? -1 : 1));
  for (const [storageKey, json] of entries) {
    const entry = JSON.parse(json);
    /** @type {Edit} */
    const edit = entry.format ? entry.edit : await migrateEntry(storageKey, entry);
    storageKeys.set(edit.id, storageKey);
    editQueue.restoreEdits([edit]);
  }
}

/** Save the queued edits. */
export const flushEdits = coalesceCalls(async () => {
  if (!editQueue.pendingEdits.length) return;
  const error = await editQueue.flush();
  updateState({ saveError: error ? getErrorMessage(error) : "" });
  publishAnnotations();
});

/** Drop the edits that the server keeps failing to save. */
export function discardFailedEdits() {
  for (const edit of [...editQueue.failedEdits]) editQueue.discardAction(edit);
  updateState({ saveError: "" });
}

addEventListener("beforeunload", (event) => {
  if (editQueue.pendingEdits.some(({ id }) => !storageKeys.has(id))) event.preventDefault();
});
