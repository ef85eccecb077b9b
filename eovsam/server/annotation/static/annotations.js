// The rules for applying an edit to an image's annotations. They use neither the DOM nor the state.
// The display and every save go through `applyEdit`. The server only compares revisions.

/** @import { AnnotatedObject, Edit, ImageAnnotations, ImageFingerprint } from "./types.js" */
/** @import { NamedMask, ObjectChange, PredictedObject, VisibleObject } from "./types.js" */
import { computeOverlap } from "./masks.js";

const MATCH_IOU_THRESHOLD = 0.5;
const FRAGMENT_IOA_THRESHOLD = 0.7;
const OBJECT_CONFLICT_MESSAGE = "Someone else has changed that object. Their version is kept.";

/** An edit that no longer applies, because the annotations differ from those that the user saw. */
export class ConflictError extends Error {}

/** Return a random 64-bit id in base 36. */
export const generateId = () =>
  Array.from(crypto.getRandomValues(new Uint32Array(2)), (part) => part.toString(36)).join("");

/**
 * Return the key by which class names are compared, as `build_name_key` does in Python.
 * @param {string} name
 */
export const buildNameKey = (name) => name.toLowerCase().replace(/[\s_/-]/g, "");

/** @type {(a: NamedMask, b: NamedMask) => boolean} */
const isMatch = (a, b) => computeOverlap(a.mask, b.mask).iou > MATCH_IOU_THRESHOLD;

/**
 * Return whether a stored object stands for a suggestion, as `filter_new_objects` does in Python.
 * @param {AnnotatedObject} suggestion
 * @param {AnnotatedObject} stored
 */
function isCovered(suggestion, stored) {
  if (suggestion.id === stored.id) return true;
  return (stored.origin ? [stored, stored.origin] : [stored]).some(({ name, mask }) => {
    const { iou, coveredFraction } = computeOverlap(suggestion.mask, mask);
    const isFragment = name === suggestion.name && coveredFraction > FRAGMENT_IOA_THRESHOLD;
    return iou > MATCH_IOU_THRESHOLD || isFragment;
  });
}

/**
 * Give each prediction the id of the previous suggestion that it matches, or else a new id.
 * An object thus keeps its id when another threshold or class list changes its mask slightly.
 * @param {PredictedObject[]} predictions
 * @param {AnnotatedObject[]} previousSuggestions
 * @returns {AnnotatedObject[]}
 */
export function assignSuggestionIds(predictions, previousSuggestions) {
  const unmatched = new Set(previousSuggestions);
  return predictions.map((prediction) => {
    const matches = [...unmatched].filter((item) => isMatch(prediction, item));
    const match = matches.find(({ name }) => name === prediction.name) ?? matches.at(0);
    if (match) unmatched.delete(match);
    return { ...prediction, id: match?.id ?? generateId(), origin: null, removed: false };
  });
}

/**
 * Return the stored objects that are not deleted, then the suggestions that none of them covers.
 * @param {ImageAnnotations} annotations
 * @param {AnnotatedObject[]} suggestions
 * @returns {VisibleObject[]}
 */
export function listVisibleObjects({ objects, checked }, suggestions) {
  return [
    ...objects.filter((item) => !item.removed).map((item) => ({ item, isStored: true })),
    ...(checked ? [] : suggestions)
      .filter((item) => !objects.some((stored) => isCovered(item, stored)))
      .map((item) => ({ item, isStored: false })),
  ];
}

/**
 * Return whether annotations were made for other pixels than those of `fingerprint`.
 * @param {ImageAnnotations} annotations
 * @param {ImageFingerprint} fingerprint
 */
export const isForOtherImage = ({ objects, checked, photo }, fingerprint) =>
  (checked || objects.length > 0) && photo?.sha256 !== fingerprint.sha256;

/**
 * Return the change of an object's name or mask. A suggestion records its `origin`.
 * @param {VisibleObject} object
 * @param {Partial<NamedMask>} fields
 * @returns {ObjectChange}
 */
export function buildCorrection(object, fields) {
  const { item } = object;
  const origin = item.origin ?? (item.score === null ? null : { name: item.name, mask: item.mask });
  return { before: object, after: { item: { ...item, origin, ...fields }, isStored: true } };
}

/**
 * Return the change that deletes a drawn object, or marks a suggested one as removed.
 * @param {VisibleObject} object
 * @returns {ObjectChange}
 */
export function buildDeletion(object) {
  const item = { ...object.item, removed: true };
  return { before: object, after: item.score === null ? null : { item, isStored: true } };
}

/**
 * Return the change that stores a new object.
 * @param {NamedMask} namedMask
 */
export function buildInsertion({ name, mask }) {
  const item = { id: generateId(), name, mask, score: null, origin: null, removed: false };
  return { before: null, after: { item, isStored: true } };
}

/**
 * Return the changes that store the suggestions among `objects` as they are.
 * @param {VisibleObject[]} objects
 * @returns {ObjectChange[]}
 */
export const buildAcceptances = (objects) =>
  objects
    .filter(({ isStored }) => !isStored)
    .map((object) => ({ before: object, after: { item: object.item, isStored: true } }));

/**
 * Return whether an edit is a judgment of the whole image, as opposed to single objects.
 * @param {Edit} edit
 */
export const affectsWholeImage = (edit) =>
  edit.checked !== null || edit.photoBefore.sha256 !== edit.photoAfter.sha256;

/**
 * Return whether the annotations contain an edit that the author of `edit` has not seen.
 * @param {ImageAnnotations} annotations
 * @param {Edit} edit
 */
function hasUnseenEdits({ revision, edit_ids: editIds }, edit) {
  const newEditCount = revision - edit.baseRevision;
  if (newEditCount < 0 || newEditCount > editIds.length) return true;
  const authorPrefix = `${edit.id.split("-")[0]}-`;
  return editIds
    .slice(editIds.length - newEditCount)
    .some((id) => !id.startsWith(authorPrefix) && !edit.pendingIds.includes(id));
}

/** @type {(item: AnnotatedObject) => unknown[]} */
const listFields = ({ name, mask, removed, origin }) => [
  name,
  mask.counts,
  removed,
  origin?.name,
  origin?.mask.counts,
];

/**
 * Return the stored object that a change replaces, if any. Throws a `ConflictError`.
 * @param {ImageAnnotations} annotations
 * @param {ObjectChange} change
 */
function findReplacedObject({ objects, checked }, { before, after }) {
  if (before && !before.isStored) {
    const covering = objects.filter((stored) => isCovered(before.item, stored));
    if (!covering.length) return undefined;
    // A correction takes precedence over another user's acceptance of the same suggestion.
    const accepted = covering.find(
      (stored) => stored.id === before.item.id || (checked && isMatch(before.item, stored)),
    );
    if (accepted && accepted.score !== null && !accepted.origin && !accepted.removed) {
      return accepted;
    }
    throw new ConflictError(OBJECT_CONFLICT_MESSAGE);
  }
  const current = objects.find(({ id }) => id === (before ?? after)?.item.id);
  if (!before && !current) return undefined;
  const expectedFields = before ? listFields(before.item) : [];
  if (current && listFields(current).every((value, index) => value === expectedFields[index])) {
    return current;
  }
  throw new ConflictError(OBJECT_CONFLICT_MESSAGE);
}

/**
 * Return the next revision of the annotations. Throws a `ConflictError` if another user has changed
 * an object that the edit changes or, if it affects the whole image, anything in the image.
 * @param {ImageAnnotations} annotations
 * @param {Edit} edit
 * @returns {ImageAnnotations}
 */
export function applyEdit(annotations, edit) {
  if (isForOtherImage(annotations, edit.photoBefore)) {
    throw new ConflictError("This photo has changed since then, so that edit was not applied.");
  }
  if (
    affectsWholeImage(edit) &&
    (hasUnseenEdits(annotations, edit) || edit.checked === annotations.checked)
  ) {
    throw new ConflictError("Someone else has edited or checked this photo. Their work is kept.");
  }
  const checked = edit.checked ?? annotations.checked;
  const objectsById = new Map(annotations.objects.map((item) => [item.id, item]));
  for (const change of edit.changes) {
    const replaced = findReplacedObject(annotations, change);
    // A checked image has no suggestions, so an object that would become one again stays stored.
    const item = change.after?.isStored || checked ? change.after?.item : undefined;
    if (replaced && replaced.id !== item?.id) objectsById.delete(replaced.id);
    if (item) objectsById.set(item.id, item);
  }
  return {
    revision: annotations.revision + 1,
    edit_ids: [...annotations.edit_ids, edit.id],
    photo: edit.photoAfter,
    checked,
    objects: [...objectsById.values()],
  };
}

/**
 * Return the edit that reverts `edit`. The caller gives it a new `id`.
 * @param {Edit} edit
 * @returns {Edit}
 */
export const invertEdit = (edit) => ({
  ...edit,
  photoBefore: edit.photoAfter,
  photoAfter: edit.photoBefore,
  changes: edit.changes.map(({ before, after }) => ({ before: after, after: before })),
  checked: edit.checked === null ? null : !edit.checked,
});
