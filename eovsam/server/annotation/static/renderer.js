// Drawing the image and its masks on the canvas, with zoom, pan and hit testing.

/** @import { Outline } from "./mask-outlines.js" */
/** @import { AnnotatedObject, Box, BrushStroke, ImageFingerprint, Point } from "./types.js" */
import { getTypedElement } from "./dom.js";
import { getOutline } from "./mask-outlines.js";
import { addStateListener, getClassColor, getVisibleObjects, state } from "./state.js";

/** @typedef {{item: AnnotatedObject, outline: Outline}} OutlinedObject */

const MARGIN_PIXELS = 14;
const MAX_SCALE = 40;
const MAX_LABEL_LENGTH = 28;
const LABEL_HEIGHT_PIXELS = 19;
const LABEL_TEXT_COLOR = "#0d0e12";

export const canvas = getTypedElement("canvas", HTMLCanvasElement);
const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
const hitTestContext = /** @type {OffscreenCanvasRenderingContext2D} */ (
  new OffscreenCanvas(1, 1).getContext("2d")
);

/** The view transform: screen point = image point * scale + (x, y). */
export const view = { scale: 1, x: 0, y: 0, isFitted: true };

/**
 * Pointer feedback, in image pixels: the cursor, a dragged box, and strokes not yet applied.
 * @type {{cursor: Point | null, box: Box | null, strokes: Set<BrushStroke>}}
 */
export const pointerOverlay = { cursor: null, box: null, strokes: new Set() };

/**
 * Return the scale at which the image fits the canvas.
 * @param {ImageFingerprint} imageSize
 */
function computeFitScale({ width, height }) {
  const availableWidth = Math.max(canvas.clientWidth - 2 * MARGIN_PIXELS, 1);
  const availableHeight = Math.max(canvas.clientHeight - 2 * MARGIN_PIXELS, 1);
  return Math.min(availableWidth / width, availableHeight / height, MAX_SCALE);
}

/** Fit the image to the canvas, and keep it fitted when the canvas is resized. */
export function fitView() {
  view.isFitted = true;
  requestRedraw();
}

/**
 * Translate the view by a distance in screen pixels.
 * @param {number} dx
 * @param {number} dy
 */
export function panView(dx, dy) {
  Object.assign(view, { x: view.x + dx, y: view.y + dy, isFitted: false });
  requestRedraw();
}

/**
 * Scale the view about a screen point. Zooming out stops at the fitted view.
 * @param {number} factor
 * @param {Point} center
 */
export function zoomView(factor, [x, y]) {
  if (!state.loadedImage) return;
  const scale = Math.min(view.scale * factor, MAX_SCALE);
  if (scale <= computeFitScale(state.loadedImage.fingerprint)) return fitView();
  const offsetRatio = 1 - scale / view.scale;
  view.scale = scale;
  panView((x - view.x) * offsetRatio, (y - view.y) * offsetRatio);
}

/**
 * Convert a point from screen pixels to image pixels.
 * @type {(point: Point) => Point}
 */
export const toImagePoint = ([x, y]) => [(x - view.x) / view.scale, (y - view.y) / view.scale];

/** @type {(point: Point) => Point} */
const toScreenPoint = ([x, y]) => [x * view.scale + view.x, y * view.scale + view.y];

/**
 * Return the visible objects from largest to smallest, so that small ones are drawn on top.
 * @returns {OutlinedObject[]}
 */
const getObjectsInDrawOrder = () =>
  getVisibleObjects()
    .map(({ item }) => ({ item, outline: getOutline(item.mask) }))
    .sort((a, b) => b.outline.area - a.outline.area);

/**
 * Return the ids of the objects at an image point, topmost first.
 * @param {Point} point
 */
export const findObjectIdsAt = ([x, y]) =>
  getObjectsInDrawOrder()
    .filter(({ outline }) => hitTestContext.isPointInPath(outline.path, x, y, "evenodd"))
    .map(({ item }) => item.id)
    .reverse();

/**
 * Stroke a path over a wider dark line, which keeps any color visible on any background.
 * @param {Path2D} path
 * @param {string} color
 * @param {number} lineWidth In screen pixels.
 */
function strokeWithBorder(path, color, lineWidth) {
  Object.assign(context, { strokeStyle: "#000000a0", lineWidth: (lineWidth + 2) / view.scale });
  context.stroke(path);
  Object.assign(context, { strokeStyle: color, lineWidth: lineWidth / view.scale });
  context.stroke(path);
}

/** @param {OutlinedObject[]} objects */
function drawMasks(objects) {
  for (const { item, outline } of objects) {
    const isHighlighted = item.id === state.hoveredId || item.id === state.selectedId;
    context.fillStyle = getClassColor(item.name);
    context.globalAlpha = state.heatmapImage ? 0 : isHighlighted ? 0.46 : 0.28;
    context.fill(outline.path, "evenodd");
    context.globalAlpha = 1;
    strokeWithBorder(outline.path, getClassColor(item.name), 1.75);
  }
  const selectedObject = objects.find(({ item }) => item.id === state.selectedId);
  if (selectedObject) strokeWithBorder(selectedObject.outline.path, "white", 2.25);
}

/** @type {(object: OutlinedObject) => number} */
const getLabelRank = ({ item }) =>
  item.id === state.selectedId ? 0 : item.id === state.hoveredId ? 1 : 2;

/**
 * Draw class names, the selected and hovered objects' first. Skip any that overlaps an earlier one.
 * @param {OutlinedObject[]} objects
 */
function drawLabels(objects) {
  /** @type {{left: number, top: number, width: number}[]} */
  const drawnLabels = [];
  context.font = "600 12px system-ui, sans-serif";
  context.textBaseline = "middle";
  for (const { item, outline } of objects.toSorted((a, b) => getLabelRank(a) - getLabelRank(b))) {
    const isTooLong = item.name.length > MAX_LABEL_LENGTH;
    const text = isTooLong ? `${item.name.slice(0, MAX_LABEL_LENGTH - 1)}…` : item.name;
    const [width, height] = [context.measureText(text).width + 12, LABEL_HEIGHT_PIXELS];
    // A small object's label goes above its box, where it does not hide the mask.
    const isSmall = outline.area * view.scale ** 2 < 3 * width * height;
    const [anchorX, anchorY] = outline.labelAnchor;
    const [x, y] = toScreenPoint([anchorX, isSmall ? outline.box[1] : anchorY]);
    const left = x - width / 2;
    const top = Math.max(y - (isSmall ? height + 3 : height / 2), Math.min(y, 0));
    const hasOverlap = drawnLabels.some(
      (other) =>
        left < other.left + other.width &&
        other.left < left + width &&
        Math.abs(top - other.top) < height,
    );
    if (hasOverlap) continue;
    drawnLabels.push({ left, top, width });
    context.beginPath();
    context.roundRect(left, top, width, height, 5);
    context.fillStyle = getClassColor(item.name);
    context.fill();
    context.fillStyle = context.strokeStyle = LABEL_TEXT_COLOR;
    context.stroke();
    context.fillText(text, left + 6, top + height / 2 + 1);
  }
}

/**
 * @param {Point} center In image pixels.
 * @param {number} radius In screen pixels.
 */
function buildCirclePath([x, y], radius) {
  const path = new Path2D();
  path.arc(x, y, radius / view.scale, 0, 2 * Math.PI);
  return path;
}

function drawPointerOverlay() {
  for (const stroke of pointerOverlay.strokes) {
    context.beginPath();
    for (const point of [stroke.points[0], ...stroke.points]) context.lineTo(...point);
    context.lineWidth = 2 * stroke.radius;
    context.strokeStyle = stroke.isEraser ? "#000000a0" : "#ffffff90";
    context.stroke();
  }
  if (pointerOverlay.box) {
    const [x0, y0, x1, y1] = pointerOverlay.box;
    const path = new Path2D();
    path.rect(x0, y0, x1 - x0, y1 - y0);
    strokeWithBorder(path, "white", 1.5);
  }
  if (pointerOverlay.cursor && ["brush", "erase"].includes(state.tool)) {
    strokeWithBorder(buildCirclePath(pointerOverlay.cursor, state.brushRadius), "white", 1);
  }
}

function drawFrame() {
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
  if (!state.loadedImage) return;
  const { fingerprint, bitmap } = state.loadedImage;
  if (view.isFitted) {
    view.scale = computeFitScale(fingerprint);
    view.x = (canvas.clientWidth - fingerprint.width * view.scale) / 2;
    view.y = (canvas.clientHeight - fingerprint.height * view.scale) / 2;
  }
  let objects = state.areMasksHidden ? [] : getObjectsInDrawOrder();
  if (state.heatmapImage) objects = objects.filter(({ item }) => item.id === state.selectedId);
  context.scale(devicePixelRatio, devicePixelRatio);
  context.save();
  context.transform(view.scale, 0, 0, view.scale, view.x, view.y);
  Object.assign(context, { lineJoin: "round", lineCap: "round", imageSmoothingQuality: "medium" });
  context.drawImage(state.heatmapImage ?? bitmap, 0, 0, fingerprint.width, fingerprint.height);
  drawMasks(objects);
  context.restore();
  if (!state.heatmapImage) drawLabels(objects);
  context.transform(view.scale, 0, 0, view.scale, view.x, view.y);
  Object.assign(context, { lineJoin: "round", lineCap: "round" });
  drawPointerOverlay();
}

let isRedrawScheduled = false;

/** Schedule one redraw for the next animation frame. */
export function requestRedraw() {
  if (isRedrawScheduled) return;
  isRedrawScheduled = true;
  requestAnimationFrame(() => {
    isRedrawScheduled = false;
    drawFrame();
  });
}

let previousImage = state.loadedImage;
/** @type {unknown[]} */
let previousInputs = [];

/** Redraw only if a drawn value changed, so that polling the server uses no CPU for rendering. */
function redrawIfChanged() {
  if (state.loadedImage !== previousImage) {
    previousImage = state.loadedImage;
    view.isFitted = true;
  }
  const { project, images, saveError, activityText, isSuggesting, ...drawnState } = state;
  const colors = getVisibleObjects().map(({ item }) => getClassColor(item.name));
  const inputs = [...Object.values(drawnState), ...colors];
  if (inputs.some((value, index) => value !== previousInputs[index])) requestRedraw();
  previousInputs = inputs;
}

addStateListener(redrawIfChanged);
new ResizeObserver(requestRedraw).observe(canvas);
