// One tab's annotations: the saved revisions, and the queue of unsaved edits. It does not use the DOM.

/** @import { AnnotatedObject, Edit, ImageAnnotations, ImageFingerprint } from "./types.js" */
/** @import { ObjectChange } from "./types.js" */
import { affectsWholeImage, applyEdit, ConflictError, generateId } from "./annotations.js";

/**
 * @typedef {object} AnnotationUpdate
 * @property {string} edit_id
 * @property {number} base_revision
 * @property {ImageFingerprint | null} photo
 * @property {boolean} checked
 * @property {AnnotatedObject[]} objects
 */

/**
 * @typedef {object} QueueEnvironment
 * @property {(imageKey: string) => Promise<ImageAnnotations>} loadAnnotations
 * @property {(imageKey: string, update: AnnotationUpdate) => Promise<ImageAnnotations>} saveUpdate
 * @property {(error: unknown) => "offline" | "retry" | "reject"} classifyError
 * @property {(edit: Edit) => void} onEnqueued
 * @property {(edit: Edit) => void} onDequeued
 * @property {(edit: Edit, error: unknown) => void} onRejected
 * @property {() => void} onChanged Called when the result of `getAnnotations` may have changed.
 */

/** @type {(edit: Edit) => (string | undefined)[]} */
const listObjectIds = (edit) => edit.changes.map(({ before, after }) => (before ?? after)?.item.id);

/**
 * Return whether two edits must be saved in order.
 * @param {Edit} edit
 * @param {Edit} other
 */
const areOrdered = (edit, other) =>
  edit.imageKey === other.imageKey &&
  (affectsWholeImage(edit) ||
    affectsWholeImage(other) ||
    listObjectIds(edit).some((id) => listObjectIds(other).includes(id)));

/** Saves edits exactly once each, and shows them at once. Calls to `flush` must not overlap. */
export class EditQueue {
  /** @type {Edit[]} Unsaved edits of any image, oldest first. */
  pendingEdits = [];
  /** @type {Set<Edit>} Those that the server failed to save in the last `flush`, or that wait. */
  failedEdits = new Set();
  #environment;
  #authorId = generateId();
  #editCount = 0;
  /** @type {Map<string, ImageAnnotations>} By image key. */
  #savedAnnotations = new Map();
  /** @type {Map<string, ImageAnnotations>} The results of `getAnnotations`. */
  #viewCache = new Map();
  /** @type {Set<string>} */
  #rejectedActionIds = new Set();

  /** @param {QueueEnvironment} environment */
  constructor(environment) {
    this.#environment = environment;
  }

  #notifyChange() {
    this.#viewCache.clear();
    this.#environment.onChanged();
  }

  /**
   * Return an image's saved annotations with its pending edits applied, if they are loaded.
   * @param {string} imageKey
   */
  getAnnotations(imageKey) {
    const cached = this.#viewCache.get(imageKey);
    let annotations = this.#savedAnnotations.get(imageKey);
    if (cached || !annotations) return cached;
    const conflictingActionIds = new Set();
    for (const edit of this.pendingEdits) {
      if (edit.imageKey !== imageKey || annotations.edit_ids.includes(edit.id)) continue;
      try {
        if (!conflictingActionIds.has(edit.actionId)) annotations = applyEdit(annotations, edit);
      } catch (error) {
        if (!(error instanceof ConflictError)) throw error;
        conflictingActionIds.add(edit.actionId); // `flush` reports it
      }
    }
    this.#viewCache.set(imageKey, annotations);
    return annotations;
  }

  /**
   * Send a request that returns an image's annotations, and adopt them unless they are outdated.
   * @param {string} imageKey
   * @param {() => Promise<ImageAnnotations>} sendRequest
   */
  async refreshAnnotations(
    imageKey,
    sendRequest = () => this.#environment.loadAnnotations(imageKey),
  ) {
    const knownAtStart = this.#savedAnnotations.get(imageKey);
    const annotations = await sendRequest();
    const known = this.#savedAnnotations.get(imageKey);
    // A revision decreases if its file is replaced, so compare only with a concurrent response.
    if (!known || known === knownAtStart || annotations.revision >= known.revision) {
      this.#savedAnnotations.set(imageKey, annotations);
      this.#notifyChange();
    }
    return annotations;
  }

  /**
   * Bind changes to the revision that the user sees now. `enqueue` applies the result.
   * @param {string} imageKey
   * @param {ImageFingerprint} photo
   * @param {ObjectChange[]} changes
   * @param {boolean | null} checked
   * @returns {Edit}
   */
  createEdit(imageKey, photo, changes, checked = null) {
    return {
      id: "",
      actionId: generateId(),
      imageKey,
      baseRevision: this.#savedAnnotations.get(imageKey)?.revision ?? 0,
      pendingIds: this.pendingEdits.map(({ id }) => id),
      photoBefore: photo,
      photoAfter: photo,
      changes,
      checked,
    };
  }

  /**
   * Queue an edit under a new id. Throws a `ConflictError` if its action was rejected, since the
   * undo of an edit that never took effect would revert someone else's.
   * @param {Edit} edit
   */
  enqueue(edit) {
    if (this.#rejectedActionIds.has(edit.actionId)) {
      throw new ConflictError("That action was not saved, so it cannot be undone or redone.");
    }
    const queuedEdit = { ...edit, id: `${this.#authorId}-${++this.#editCount}` };
    this.#environment.onEnqueued(queuedEdit);
    this.restoreEdits([queuedEdit]);
  }

  /**
   * Queue edits that already have ids, such as those of an earlier page load.
   * @param {Edit[]} edits
   */
  restoreEdits(edits) {
    this.pendingEdits = [...this.pendingEdits, ...edits];
    this.#notifyChange();
  }

  /** @param {Edit[]} edits */
  #dequeue(edits) {
    this.pendingEdits = this.pendingEdits.filter((edit) => !edits.includes(edit));
    for (const edit of edits) {
      this.failedEdits.delete(edit);
      this.#environment.onDequeued(edit);
    }
    this.#notifyChange();
  }

  /**
   * Drop an edit, and its queued undos and redos.
   * @param {Edit} edit
   */
  discardAction({ actionId }) {
    this.#rejectedActionIds.add(actionId);
    this.#dequeue(this.pendingEdits.filter((edit) => edit.actionId === actionId));
  }

  /**
   * Apply an edit to the latest revision and save it, until no other write comes between.
   * @param {Edit} edit
   */
  async #saveEdit(edit) {
    const { imageKey } = edit;
    let latest = await this.refreshAnnotations(imageKey);
    while (!latest.edit_ids.includes(edit.id)) {
      const { photo, checked, objects } = applyEdit(latest, edit);
      const update = { edit_id: edit.id, base_revision: latest.revision, photo, checked, objects };
      latest = await this.refreshAnnotations(imageKey, () =>
        this.#environment.saveUpdate(imageKey, update),
      );
    }
  }

  /**
   * Save the queued edits. One that fails holds back only the edits that depend on it.
   * @returns {Promise<unknown>} The error that left edits in the queue, or null.
   */
  async flush() {
    /** @type {Set<Edit>} */
    const failedEdits = new Set();
    let lastError = null;
    while (true) {
      const edit = this.pendingEdits.find((pending) => !failedEdits.has(pending));
      if (!edit) break;
      if (failedEdits.values().some((failed) => areOrdered(edit, failed))) {
        failedEdits.add(edit);
        continue;
      }
      try {
        await this.#saveEdit(edit);
        this.#dequeue([edit]);
      } catch (error) {
        const outcome =
          error instanceof ConflictError ? "reject" : this.#environment.classifyError(error);
        if (outcome === "offline") return error;
        if (outcome === "retry") {
          failedEdits.add(edit);
          lastError = error;
        } else {
          this.discardAction(edit);
          this.#environment.onRejected(edit, error);
        }
      }
    }
    this.failedEdits = failedEdits;
    return lastError;
  }
}
