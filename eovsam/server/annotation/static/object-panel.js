// The list of objects, and the inspector for the selected one.

/** @import { VisibleObject } from "./types.js" */
import { deleteObject, renameObject, restoreDeletedObjects, toggleExample } from "./actions.js";
import { createRemoveButton, createSwatch } from "./class-panel.js";
import { createElement, createSpan, getElement, getTypedElement, renderList } from "./dom.js";
import {
  addStateListener,
  getClassColor,
  getClasses,
  getDeletedObjects,
  getSelectedObject,
  getVisibleObjects,
  hasImageChanged,
  isExample,
  state,
  updateState,
} from "./state.js";

/**
 * @typedef {object} ObjectRow
 * @property {string} id
 * @property {string} name
 * @property {string} color
 * @property {string} detailText
 * @property {boolean} isStored
 * @property {boolean} isSelected
 */

const objectList = getElement("object-list");
const renameInput = getTypedElement("rename-input", HTMLInputElement);
/** @type {string | null} The object that was selected when `renameInput` received focus. */
let renameTargetId = null;
let lastScrollKey = "";

/**
 * Return a suggestion's score, or how a stored object was created.
 * @param {VisibleObject} object
 */
function getDetailText({ item, isStored }) {
  if (!isStored) return item.score?.toFixed(2) ?? "";
  if (isExample(item)) return "example";
  return item.score === null ? "added" : item.origin ? "corrected" : "kept";
}

/** @param {ObjectRow} row */
function createObjectRow({ id, name, color, detailText, isStored, isSelected }) {
  return createElement(
    "li",
    { onpointerenter: () => updateState({ hoveredId: id }) },
    createElement(
      "button",
      {
        className: "row",
        ariaPressed: String(isSelected),
        onclick: () => updateState({ selectedId: id }),
      },
      createSwatch(color, !isStored),
      createSpan("name", name),
      createSpan("detail", detailText),
    ),
    createRemoveButton(`Delete this ${name}`, () => deleteObject(id)),
  );
}

function getEmptyListMessage() {
  if (!state.loadedImage || hasImageChanged()) return "";
  if (state.annotations?.checked) return "This photo is checked as having no objects.";
  if (!state.suggestions) return "";
  if (!getClasses().length) return "Type names above to find objects, or add one with a click.";
  return "Nothing was found. Lower the threshold, try other words, or add an object with a click.";
}

/**
 * Select the previous or next object, wrapping around at the ends of the list.
 * @param {-1 | 1} offset
 */
export function selectAdjacentObject(offset) {
  const ids = getVisibleObjects().map(({ item }) => item.id);
  const currentIndex = ids.indexOf(state.selectedId ?? "");
  const nextIndex = currentIndex < 0 ? Math.min(offset, 0) : (currentIndex + offset) % ids.length;
  updateState({ selectedId: ids.at(nextIndex) ?? null });
}

function renderObjectList() {
  const rows = getVisibleObjects().map((object) => ({
    id: object.item.id,
    name: object.item.name,
    color: getClassColor(object.item.name),
    detailText: getDetailText(object),
    isStored: object.isStored,
    isSelected: object.item.id === state.selectedId,
  }));
  renderList(objectList, rows, createObjectRow);
  getElement("empty-message").textContent = rows.length ? "" : getEmptyListMessage();
  const deletedCount = getDeletedObjects().length;
  Object.assign(getElement("restore-deleted"), {
    hidden: !deletedCount,
    textContent: `Restore ${deletedCount} deleted`,
  });
}

function renderInspector() {
  const item = getSelectedObject()?.item;
  getElement("inspector").hidden = !item;
  if (!item) return;
  if (document.activeElement !== renameInput) renameInput.value = item.name;
  const classNames = getClasses().map(({ name }) => name);
  renderList(getElement("class-name-options"), classNames, (value) =>
    createElement("option", { value }),
  );
  getElement("toggle-example").ariaPressed = String(isExample(item));
  getElement("toggle-example-label").textContent = isExample(item) ? "Example" : "Find similar";
}

const revealSelectedRow = () =>
  objectList.querySelector("[aria-pressed=true]")?.scrollIntoView({ block: "nearest" });

/** Scroll to the selected row when the selection changes, or when its row moves. */
function revealSelectedRowIfMoved() {
  const index = getVisibleObjects().findIndex(({ item }) => item.id === state.selectedId);
  const scrollKey = `${state.selectedId} ${index}`;
  if (scrollKey !== lastScrollKey) revealSelectedRow();
  lastScrollKey = scrollKey;
}

renameInput.onfocus = () => {
  renameTargetId = state.selectedId;
  renameInput.select();
};
renameInput.onchange = () => renameObject(renameInput.value, renameTargetId);
getElement("rename-form").onsubmit = (event) => {
  event.preventDefault();
  renameInput.blur();
};
objectList.onpointerleave = () => updateState({ hoveredId: null });
getElement("restore-deleted").onclick = () => restoreDeletedObjects();
getElement("delete-object").onclick = () => deleteObject();
getElement("toggle-example").onclick = () => toggleExample();

addStateListener(renderObjectList);
addStateListener(renderInspector);
addStateListener(revealSelectedRowIfMoved);
new ResizeObserver(revealSelectedRow).observe(objectList); // the heatmaps shrink the list
