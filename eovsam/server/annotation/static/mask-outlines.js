// Tracing COCO RLE masks as canvas paths. The cost is proportional to the perimeter, not the area.

/** @import { ColumnSpans } from "./masks.js" */
/** @import { Box, Point, RleMask } from "./types.js" */
import { computeColumnSpans } from "./masks.js";

/**
 * @typedef {object} Outline
 * @property {Path2D} path In image pixels. Fill it with the even-odd rule.
 * @property {number} imageHeight
 * @property {number} area In pixels.
 * @property {Box} box
 * @property {Point} labelAnchor A point well inside the mask.
 */

const OUTLINE_CACHE_SIZE = 1500;

/** A corner of a rectilinear outline. It has one horizontal and one vertical neighbor. */
class Corner {
  /**
   * @param {number} x
   * @param {number} y
   */
  constructor(x, y) {
    this.x = x;
    this.y = y;
    /** @type {Corner} */
    this.horizontalNeighbor = this;
    /** @type {Corner} */
    this.verticalNeighbor = this;
    this.isVisited = false;
  }
}

/**
 * Find the outline's corners in a left-to-right sweep, and link each to its two neighbors.
 * @param {ColumnSpans} columnSpans
 */
function findCorners(columnSpans) {
  const boundaryXs = new Set([...columnSpans.keys()].flatMap((x) => [x, x + 1]));
  /** @type {Corner[]} */
  const corners = [];
  /** @type {Map<number, Corner>} By y: the corner at which the latest horizontal edge began. */
  const edgeStarts = new Map();
  for (const x of [...boundaryXs].sort((a, b) => a - b)) {
    const leftYs = new Set(columnSpans.get(x - 1));
    const rightYs = new Set(columnSpans.get(x));
    const cornerYs = [...leftYs.symmetricDifference(rightYs)].sort((a, b) => a - b);
    for (const [index, y] of cornerYs.entries()) {
      const corner = new Corner(x, y);
      if (index % 2) {
        corner.verticalNeighbor = corners[corners.length - 1];
        corner.verticalNeighbor.verticalNeighbor = corner;
      }
      const edgeStart = leftYs.has(y) && edgeStarts.get(y);
      if (edgeStart) {
        corner.horizontalNeighbor = edgeStart;
        edgeStart.horizontalNeighbor = corner;
      } else {
        edgeStarts.set(y, corner);
      }
      corners.push(corner);
    }
  }
  return corners;
}

/**
 * Follow alternating horizontal and vertical edges to form closed rings.
 * @param {Corner[]} corners
 */
function traceRings(corners) {
  const rings = [];
  for (let corner of corners) {
    const ring = [];
    for (; !corner.isVisited; corner = corner.horizontalNeighbor.verticalNeighbor) {
      corner.isVisited = corner.horizontalNeighbor.isVisited = true;
      ring.push(corner, corner.horizontalNeighbor);
    }
    if (ring.length) rings.push(ring);
  }
  return rings;
}

/**
 * Build a path whose corners are beveled by half a pixel, which smooths diagonal edges.
 * @param {Corner[][]} rings
 */
function buildPath(rings) {
  const path = new Path2D();
  for (const ring of rings) {
    for (const [index, start] of ring.entries()) {
      const end = ring[(index + 1) % ring.length];
      const [dx, dy] = [Math.sign(end.x - start.x) / 2, Math.sign(end.y - start.y) / 2];
      path[index ? "lineTo" : "moveTo"](start.x + dx, start.y + dy);
      path.lineTo(end.x - dx, end.y - dy);
    }
    path.closePath();
  }
  return path;
}

/**
 * Compute a mask's area and box. The label anchor is the center of a long span far from the sides.
 * @param {ColumnSpans} columnSpans
 */
function measureMask(columnSpans) {
  const xs = [...columnSpans.keys()];
  /** @type {Box} */
  const box = [xs[0], Infinity, xs[xs.length - 1] + 1, 0];
  /** @type {Point} */
  let labelAnchor = [0, 0];
  let [area, maxClearance] = [0, -1];
  for (const [x, ys] of columnSpans) {
    box[1] = Math.min(box[1], ys[0]);
    box[3] = Math.max(box[3], ys[ys.length - 1]);
    for (let index = 0; index < ys.length; index += 2) {
      const spanLength = ys[index + 1] - ys[index];
      const clearance = spanLength * Math.min(x + 1 - box[0], box[2] - x);
      if (clearance > maxClearance) {
        maxClearance = clearance;
        labelAnchor = [x, ys[index] + spanLength / 2];
      }
      area += spanLength;
    }
  }
  return { area, box, labelAnchor };
}

/** @type {Map<string, Outline>} By `counts`, with first-in, first-out eviction. */
const outlineCache = new Map();

/**
 * Return the outline of a non-empty mask, from a cache if possible.
 * @param {RleMask} mask
 * @returns {Outline}
 */
export function getOutline(mask) {
  const [imageHeight] = mask.size;
  const cachedOutline = outlineCache.get(mask.counts);
  if (cachedOutline?.imageHeight === imageHeight) return cachedOutline;
  if (outlineCache.size >= OUTLINE_CACHE_SIZE) {
    const [oldestKey] = outlineCache.keys();
    outlineCache.delete(oldestKey);
  }
  const columnSpans = computeColumnSpans(mask);
  const path = buildPath(traceRings(findCorners(columnSpans)));
  const outline = { path, imageHeight, ...measureMask(columnSpans) };
  outlineCache.set(mask.counts, outline);
  return outline;
}
