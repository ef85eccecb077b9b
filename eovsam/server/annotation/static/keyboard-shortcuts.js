// Keyboard shortcuts, and the help dialog that lists them.

import {
  deleteObject,
  markImageChecked,
  redoAction,
  renameObject,
  toggleExample,
  undoAction,
} from "./actions.js";
import { toggleActiveClass } from "./class-panel.js";
import { createElement, getElement, getTypedElement } from "./dom.js";
import { selectAdjacentObject } from "./object-panel.js";
import { setBrushRadius, setTool, toggleMasks } from "./pointer-tools.js";
import { openAdjacentImage } from "./project-sync.js";
import { fitView } from "./renderer.js";
import { getClasses, getSelectedObject, state, updateState } from "./state.js";

/** @typedef {Record<string, (event: KeyboardEvent) => unknown>} Handlers By lowercase key name. */

const BRUSH_RESIZE_FACTOR = 1.25;

/**
 * Assign a class to the selected object, or else toggle it as the class of new objects.
 * @param {number} classIndex
 */
function chooseClass(classIndex) {
  const name = getClasses()[classIndex]?.name;
  if (name && getSelectedObject()) renameObject(name);
  else if (name) toggleActiveClass(name);
}

const showHelpDialog = () => getTypedElement("help-dialog", HTMLDialogElement).showModal();

/** @type {[label: string, description: string, handlers: Handlers][]} */
const SHORTCUTS = [
  [
    "← →",
    "Previous and next photo",
    {
      arrowleft: () => openAdjacentImage(-1),
      arrowright: () => openAdjacentImage(1),
    },
  ],
  ["Enter", "Mark as checked, and go on", { enter: () => markImageChecked() }],
  ["N", "Type names", { n: () => getElement("class-input").focus() }],
  [
    "V A B E",
    "Select, add, brush, erase",
    {
      v: () => setTool("select"),
      a: () => setTool("add"),
      b: () => setTool("brush"),
      e: () => setTool("erase"),
    },
  ],
  [
    "↑ ↓",
    "Previous and next object",
    { arrowup: () => selectAdjacentObject(-1), arrowdown: () => selectAdjacentObject(1) },
  ],
  ["Esc", "Select nothing", { escape: () => updateState({ selectedId: null }) }],
  ["Del", "Delete the object", { delete: () => deleteObject(), backspace: () => deleteObject() }],
  ["R", "Rename it", { r: () => getElement("rename-input").focus() }],
  [
    "1–9",
    "Give it a class, or choose one for new objects",
    Object.fromEntries([..."123456789"].map((digit, index) => [digit, () => chooseClass(index)])),
  ],
  ["T", "Teach its class by this example", { t: () => toggleExample() }],
  [
    "Ctrl+Z",
    "Undo; with Shift, redo",
    {
      "ctrl+z": ({ shiftKey }) => (shiftKey ? redoAction() : undoAction()),
      "ctrl+y": () => redoAction(),
    },
  ],
  [
    "[ ]",
    "Brush size",
    {
      "[": () => setBrushRadius(state.brushRadius / BRUSH_RESIZE_FACTOR),
      "]": () => setBrushRadius(state.brushRadius * BRUSH_RESIZE_FACTOR),
    },
  ],
  ["H", "Hide the masks", { h: toggleMasks }],
  ["F", "Fit the photo. Scroll zooms; Space and a drag moves", { f: fitView }],
  ["?", "This list", { "?": showHelpDialog }],
];
const HANDLERS_BY_KEY = new Map(SHORTCUTS.flatMap(([, , handlers]) => Object.entries(handlers)));

addEventListener("keydown", (event) => {
  const { target, key = "" } = event;
  if (!(target instanceof Element) || document.querySelector("dialog[open]") || event.altKey) {
    return;
  }
  if (target instanceof HTMLInputElement && !target.hasAttribute("type")) {
    if (key !== "Escape") return;
    if (target.id === "rename-input") target.value = getSelectedObject()?.item.name ?? "";
    return target.blur();
  }
  const isHandledByControl =
    key === "Enter" ? target.matches("button") : key.startsWith("Arrow") && target.matches("input");
  const modifierPrefix = event.ctrlKey || event.metaKey ? "ctrl+" : "";
  const handler = HANDLERS_BY_KEY.get(modifierPrefix + key.toLowerCase());
  if (!handler || isHandledByControl || (event.repeat && key === "Enter")) return;
  event.preventDefault();
  handler(event);
});

// Ignore the second click of a double click on a button that the first click moves or replaces.
const SINGLE_CLICK_SELECTOR = ".remove, #mark-checked, #reopen, #toggle-example, #changed-banner *";
addEventListener(
  "click",
  (event) => {
    const { detail: clickCount, target } = event;
    if (clickCount > 1 && target instanceof Element && target.closest(SINGLE_CLICK_SELECTOR)) {
      event.stopPropagation();
      target.closest("button")?.blur();
    }
  },
  { capture: true },
);

// Blur a button or slider after a mouse click, so that Enter and the arrows act as shortcuts again.
addEventListener("click", ({ detail: clickCount, target }) => {
  if (!clickCount || !(target instanceof Element) || target.closest("dialog")) return;
  // The click may have rebuilt its list, which moves the focus to a new button.
  const control = document.activeElement?.closest("button, [type=range]");
  if (control instanceof HTMLElement && !control.closest("dialog")) control.blur();
});

getElement("show-help").onclick = showHelpDialog;
getElement("shortcut-list").append(
  ...SHORTCUTS.flatMap(([label, description]) => [
    createElement("dt", {}, createElement("kbd", {}, label)),
    createElement("dd", {}, description),
  ]),
);
