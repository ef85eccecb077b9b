// Pointer input on the canvas (select, add, paint, pan, zoom), and the toolbar.

/** @import { Tool } from "./state.js" */
/** @import { BrushStroke, Point } from "./types.js" */
import { addObject, applyStroke, refineSelectedObject } from "./actions.js";
import { getElement, getTypedElement, showNotification } from "./dom.js";
import {
  canvas,
  findObjectIdsAt,
  fitView,
  panView,
  pointerOverlay,
  requestRedraw,
  toImagePoint,
  view,
  zoomView,
} from "./renderer.js";
import { addStateListener, state, updateState } from "./state.js";

/**
 * @typedef {object} Gesture The input between a pointerdown and its pointerup.
 * @property {Tool | "pan"} mode
 * @property {string} imageKey The image on which it began.
 * @property {PointerEvent} startEvent
 * @property {PointerEvent} lastEvent
 * @property {boolean} [isDrag]
 * @property {BrushStroke} [stroke]
 */

const DRAG_THRESHOLD_PIXELS = 5;
const DOUBLE_CLICK_MS = 500;
const [MIN_BRUSH_RADIUS_PIXELS, MAX_BRUSH_RADIUS_PIXELS] = [2, 80];
const [MIDDLE_BUTTON, RIGHT_BUTTON] = [1, 2];
const CURSORS = { select: "default", add: "crosshair", brush: "none", erase: "none" };
/** @type {Gesture | null} */
let gesture = null;
let isSpaceDown = false;
/** @type {PointerEvent | null} The last click that prompted the model. */
let lastPromptEvent = null;

const isBrushActive = () => state.tool === "brush" || state.tool === "erase";

/**
 * Activate a tool, if the model supports it.
 * @param {Tool} tool
 */
export function setTool(tool) {
  if (tool === "add" && !state.project?.is_interactive) {
    return showNotification("This model cannot find an object from a click. Use the brush.");
  }
  updateState({ tool, hoveredId: null, areMasksHidden: false });
}

/**
 * Set the brush radius, clamped to its range.
 * @param {number} radius In screen pixels.
 */
export const setBrushRadius = (radius) =>
  updateState({
    brushRadius: Math.min(Math.max(radius, MIN_BRUSH_RADIUS_PIXELS), MAX_BRUSH_RADIUS_PIXELS),
  });

/** Hide or show all masks. */
export const toggleMasks = () => updateState({ areMasksHidden: !state.areMasksHidden });

/**
 * Return whether a click is the second of a double click. Pointer events have no click count.
 * @param {PointerEvent} event
 */
const isRepeatedPrompt = ({ timeStamp, x, y, button, shiftKey }) =>
  lastPromptEvent?.button === button &&
  lastPromptEvent.shiftKey === shiftKey &&
  timeStamp - lastPromptEvent.timeStamp < DOUBLE_CLICK_MS &&
  Math.hypot(x - lastPromptEvent.x, y - lastPromptEvent.y) <= DRAG_THRESHOLD_PIXELS;

/** @param {MouseEvent} event */
const getImagePoint = (event) => toImagePoint([event.offsetX, event.offsetY]);

/**
 * Refine, add or select an object, depending on the tool and the modifier keys.
 * @param {PointerEvent} event
 * @param {{width: number, height: number}} imageSize
 */
function handleClick(event, { width, height }) {
  const [x, y] = getImagePoint(event);
  /** @type {Point} */
  const pixel = [Math.floor(x), Math.floor(y)];
  const isInside = x >= 0 && y >= 0 && x < width && y < height;
  const isNegative = event.altKey || event.button === RIGHT_BUTTON;
  const isRefinement = isNegative || event.shiftKey;
  if (isInside && (isRefinement || state.tool === "add")) {
    if (isRepeatedPrompt(event)) return;
    lastPromptEvent = event;
    return isRefinement ? refineSelectedObject(pixel, !isNegative) : addObject({ points: [pixel] });
  }
  const ids = findObjectIdsAt([x, y]); // repeated clicks cycle through overlapping objects
  updateState({ selectedId: ids[(ids.indexOf(state.selectedId ?? "") + 1) % ids.length] ?? null });
}

function endGesture() {
  gesture = pointerOverlay.box = null;
  requestRedraw();
}

canvas.onpointerdown = (event) => {
  if (!state.loadedImage) return;
  canvas.setPointerCapture(event.pointerId);
  const mode = event.button === MIDDLE_BUTTON || isSpaceDown ? "pan" : state.tool;
  gesture = { mode, startEvent: event, lastEvent: event, imageKey: state.imageKey };
  if (mode === "brush" || mode === "erase") {
    gesture.stroke = {
      points: [getImagePoint(event)],
      radius: state.brushRadius / view.scale,
      isEraser: mode === "erase" || event.button === RIGHT_BUTTON,
    };
    pointerOverlay.strokes.add(gesture.stroke);
    requestRedraw();
  }
};

canvas.onpointermove = (event) => {
  if (!state.loadedImage) return;
  const point = getImagePoint(event);
  pointerOverlay.cursor = point;
  if (gesture) {
    const { mode, startEvent, lastEvent, stroke } = gesture;
    const distance = Math.hypot(event.x - startEvent.x, event.y - startEvent.y);
    gesture.isDrag ||= distance > DRAG_THRESHOLD_PIXELS;
    if (stroke) {
      stroke.points.push(point);
    } else if (gesture.isDrag && mode === "add") {
      pointerOverlay.box = [...getImagePoint(startEvent), ...point];
    } else if (gesture.isDrag) {
      panView(event.x - lastEvent.x, event.y - lastEvent.y);
    }
    gesture.lastEvent = event;
  } else if (state.tool === "select") {
    const hoveredId = findObjectIdsAt(point)[0] ?? null;
    if (hoveredId !== state.hoveredId) updateState({ hoveredId });
  }
  if (gesture || isBrushActive()) requestRedraw();
};

canvas.onpointerup = (event) => {
  if (!gesture) return;
  const { mode, isDrag, stroke, imageKey } = gesture;
  const { box } = pointerOverlay;
  endGesture();
  if (imageKey === state.imageKey && state.loadedImage) {
    if (stroke) applyStroke(stroke);
    else if (box) addObject({ box });
    else if (!isDrag && mode !== "pan") handleClick(event, state.loadedImage.fingerprint);
  }
  if (stroke) pointerOverlay.strokes.delete(stroke);
  requestRedraw();
};

canvas.onpointercancel = () => {
  if (gesture?.stroke) pointerOverlay.strokes.delete(gesture.stroke);
  endGesture();
};

canvas.onpointerleave = () => {
  pointerOverlay.cursor = null;
  updateState({ hoveredId: null });
  requestRedraw();
};

canvas.oncontextmenu = (event) => event.preventDefault();
canvas.addEventListener(
  "wheel",
  (event) => {
    event.preventDefault();
    const factor = Math.exp(-event.deltaY / (event.ctrlKey ? 100 : 400)); // a pinch sets ctrlKey
    zoomView(factor, [event.offsetX, event.offsetY]);
  },
  { passive: false },
);

/** @param {KeyboardEvent} event */
function trackSpaceKey({ code, type }) {
  if (code === "Space") isSpaceDown = type === "keydown";
}

addEventListener("keydown", trackSpaceKey);
addEventListener("keyup", trackSpaceKey);
addEventListener("blur", () => {
  isSpaceDown = false;
});

/** @type {NodeListOf<HTMLButtonElement>} */
const toolButtons = document.querySelectorAll("[data-tool]");
const brushSlider = getTypedElement("brush-size", HTMLInputElement);
for (const button of toolButtons) {
  button.onclick = () => setTool(/** @type {Tool} */ (button.dataset.tool));
}
brushSlider.oninput = () => setBrushRadius(brushSlider.valueAsNumber);
getElement("toggle-masks").onclick = toggleMasks;
getElement("fit-view").onclick = fitView;

function renderToolbar() {
  for (const button of toolButtons) button.ariaPressed = String(button.dataset.tool === state.tool);
  getElement("toggle-masks").ariaPressed = String(state.areMasksHidden);
  brushSlider.hidden = !isBrushActive();
  brushSlider.value = String(state.brushRadius);
  canvas.style.cursor = state.hoveredId ? "pointer" : CURSORS[state.tool];
}

addStateListener(renderToolbar);
