// Decoding, encoding, comparing, painting and resizing COCO RLE masks. It does not use the DOM.

/** @import { BrushStroke, ImageSize, Point, RleMask } from "./types.js" */

/** @typedef {Map<number, number[]>} ColumnSpans For each x: start y, end y, start y, and so on. */
/** @typedef {[start: number, end: number]} Interval Column-major pixel indices; end is exclusive. */

/**
 * Decode the `counts` string of a compressed RLE, as `decode_run_lengths` does in schemas.py.
 * @param {string} counts
 */
function decodeRunLengths(counts) {
  /** @type {number[]} */
  const runs = [];
  for (let position = 0; position < counts.length;) {
    let [value, scale, code] = [0, 1, 32];
    while (code & 32) {
      code = counts.charCodeAt(position++) - 48;
      value += (code & 31) * scale;
      scale *= 32;
    }
    if (code & 16) value -= scale;
    runs.push(value + (runs.length > 2 ? runs[runs.length - 2] : 0));
  }
  return runs;
}

/**
 * Split a mask's foreground runs at column boundaries.
 * @param {RleMask} mask
 */
export function computeColumnSpans({ size: [height], counts }) {
  /** @type {ColumnSpans} */
  const columnSpans = new Map();
  let pixelIndex = 0;
  for (const [runIndex, runLength] of decodeRunLengths(counts).entries()) {
    const runEnd = pixelIndex + runLength;
    while (runIndex % 2 && pixelIndex < runEnd) {
      const x = Math.floor(pixelIndex / height);
      const spanEnd = Math.min(runEnd, (x + 1) * height);
      if (!columnSpans.has(x)) columnSpans.set(x, []);
      columnSpans.get(x)?.push(pixelIndex - x * height, spanEnd - x * height);
      pixelIndex = spanEnd;
    }
    pixelIndex = runEnd;
  }
  return columnSpans;
}

/**
 * Encode run lengths as the `counts` string of a compressed RLE.
 * @param {number[]} runs
 */
function encodeRunLengths(runs) {
  let counts = "";
  for (const [index, run] of runs.entries()) {
    let value = run - (index > 2 ? runs[index - 2] : 0);
    for (let hasMore = true; hasMore;) {
      const digit = value & 31;
      value >>= 5;
      hasMore = value !== (digit & 16 ? -1 : 0);
      counts += String.fromCharCode(48 + digit + (hasMore ? 32 : 0));
    }
  }
  return counts;
}

/** @type {WeakMap<RleMask, {intervals: Interval[], area: number}>} */
const decodedMaskCache = new WeakMap();

/**
 * Return a mask's foreground intervals in order, and its area.
 * @param {RleMask} mask
 */
function decodeMask(mask) {
  let decoded = decodedMaskCache.get(mask);
  if (decoded) return decoded;
  decoded = { intervals: [], area: 0 };
  let pixelIndex = 0;
  for (const [runIndex, runLength] of decodeRunLengths(mask.counts).entries()) {
    if (runIndex % 2) {
      decoded.intervals.push([pixelIndex, pixelIndex + runLength]);
      decoded.area += runLength;
    }
    pixelIndex += runLength;
  }
  decodedMaskCache.set(mask, decoded);
  return decoded;
}

/**
 * Sort intervals, merge those that touch, and drop empty ones.
 * @param {Interval[]} intervals
 */
function mergeIntervals(intervals) {
  /** @type {Interval[]} */
  const merged = [];
  for (const [start, end] of intervals.toSorted((a, b) => a[0] - b[0])) {
    const last = merged.at(-1);
    if (last && start <= last[1]) last[1] = Math.max(last[1], end);
    else if (start < end) merged.push([start, end]);
  }
  return merged;
}

/**
 * Return the pixels outside all intervals.
 * @param {Interval[]} intervals
 * @param {number} pixelCount
 * @returns {Interval[]}
 */
function invertIntervals(intervals, pixelCount) {
  const merged = mergeIntervals(intervals);
  const starts = [0, ...merged.map(([, end]) => end)];
  return starts.map((start, index) => [start, merged[index]?.[0] ?? pixelCount]);
}

/**
 * Encode the union of intervals as a mask.
 * @param {Interval[]} intervals
 * @param {ImageSize} imageSize
 * @returns {RleMask | null} Null if it is empty.
 */
function encodeMask(intervals, { width, height }) {
  const boundaries = mergeIntervals(intervals).flat();
  if (!boundaries.length) return null;
  if (boundaries.at(-1) !== width * height) boundaries.push(width * height);
  const runs = boundaries.map((boundary, index) => boundary - (boundaries[index - 1] ?? 0));
  return { size: [height, width], counts: encodeRunLengths(runs) };
}

/**
 * Compute the IoU of two masks of one size, and the fraction of `mask` that `other` covers.
 * @param {RleMask} mask
 * @param {RleMask} other
 */
export function computeOverlap(mask, other) {
  const [first, second] = [decodeMask(mask), decodeMask(other)];
  let [firstIndex, secondIndex, intersection] = [0, 0, 0];
  while (firstIndex < first.intervals.length && secondIndex < second.intervals.length) {
    const [a, b] = [first.intervals[firstIndex], second.intervals[secondIndex]];
    intersection += Math.max(Math.min(a[1], b[1]) - Math.max(a[0], b[0]), 0);
    if (a[1] < b[1]) firstIndex++;
    else secondIndex++;
  }
  const union = first.area + second.area - intersection;
  return { iou: intersection / union, coveredFraction: intersection / first.area };
}

/**
 * Return the pixels whose centers are within `radius` of a line segment.
 * @param {Point} start
 * @param {Point} end
 * @param {number} radius
 * @param {ImageSize} imageSize
 */
function rasterizeSegment([x0, y0], [x1, y1], radius, { width, height }) {
  /** @type {Interval[]} */
  const intervals = [];
  const scale = radius / Math.hypot(x1 - x0, y1 - y0);
  const [normalX, normalY] = [(y0 - y1) * scale, (x1 - x0) * scale];
  const endX = Math.min(Math.max(x0, x1) + radius, width);
  for (let x = Math.max(Math.floor(Math.min(x0, x1) - radius), 0); x < endX; x++) {
    // The shape is convex, so its extent in a column is that of its two caps and two sides.
    const ys = [];
    for (const sign of [-1, 1]) {
      ys.push(y0 + sign * Math.sqrt(radius ** 2 - (x + 0.5 - x0) ** 2));
      ys.push(y1 + sign * Math.sqrt(radius ** 2 - (x + 0.5 - x1) ** 2));
      const fraction = (x + 0.5 - x0 - sign * normalX) / (x1 - x0);
      if (fraction >= 0 && fraction <= 1) ys.push(y0 + sign * normalY + fraction * (y1 - y0));
    }
    const crossings = ys.filter(Number.isFinite);
    const top = Math.max(Math.ceil(Math.min(...crossings) - 0.5), 0);
    const bottom = Math.min(Math.floor(Math.max(...crossings) + 0.5), height);
    if (top < bottom) intervals.push([x * height + top, x * height + bottom]);
  }
  return intervals;
}

/**
 * Paint or erase a brush stroke.
 * @param {RleMask | undefined} mask Undefined starts a new mask.
 * @param {BrushStroke} stroke
 * @param {ImageSize} imageSize
 * @returns {RleMask | null} Null if the result is empty.
 */
export function paintStroke(mask, { points, radius, isEraser }, imageSize) {
  const effectiveRadius = Math.max(radius, Math.SQRT1_2); // reaches at least one pixel center
  const painted = points.flatMap((point, index) =>
    rasterizeSegment(points[index - 1] ?? point, point, effectiveRadius, imageSize),
  );
  const existing = mask ? decodeMask(mask).intervals : [];
  if (!isEraser) return encodeMask([...existing, ...painted], imageSize);
  const pixelCount = imageSize.width * imageSize.height;
  const background = [...invertIntervals(existing, pixelCount), ...painted];
  return encodeMask(invertIntervals(background, pixelCount), imageSize);
}

/**
 * Resize a mask by nearest-neighbor sampling.
 * @param {RleMask} mask
 * @param {ImageSize} imageSize
 * @returns {RleMask | null} Null if no pixel remains.
 */
export function resizeMask(mask, imageSize) {
  const { width, height } = imageSize;
  const [sourceHeight, sourceWidth] = mask.size;
  const columnSpans = computeColumnSpans(mask);
  /** @type {Interval[]} */
  const intervals = [];
  for (let x = 0; x < width; x++) {
    const sourceYs = columnSpans.get(Math.floor(((x + 0.5) * sourceWidth) / width)) ?? [];
    const indices = sourceYs.map((y) => x * height + Math.ceil((y * height) / sourceHeight - 0.5));
    for (let index = 0; index < indices.length; index += 2) {
      intervals.push([indices[index], indices[index + 1]]);
    }
  }
  return encodeMask(intervals, imageSize);
}
