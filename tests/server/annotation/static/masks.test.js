// Tests of mask operations against per-pixel definitions.

import assert from "node:assert/strict";
import { test } from "node:test";
import {
  computeOverlap,
  paintStroke,
  resizeMask,
} from "../../../../eovsam/server/annotation/static/masks.js";
import { createRandom, listPixels } from "./helpers.js";

const SIZE = { width: 40, height: 30 };

function filterPixels({ width, height }, predicate) {
  const pixels = [];
  for (let x = 0; x < width; x++) {
    for (let y = 0; y < height; y++) if (predicate(x, y)) pixels.push(`${x},${y}`);
  }
  return pixels;
}

function isUnderStroke({ points, radius }, x, y) {
  return points.some(([x1, y1], index) => {
    const [x0, y0] = points[index - 1] ?? [x1, y1];
    const [dx, dy] = [x1 - x0, y1 - y0];
    const projection = ((x + 0.5 - x0) * dx + (y + 0.5 - y0) * dy) / (dx * dx + dy * dy) || 0;
    const fraction = Math.min(Math.max(projection, 0), 1);
    return Math.hypot(x + 0.5 - x0 - fraction * dx, y + 0.5 - y0 - fraction * dy) <= radius;
  });
}

function createStroke(random, isEraser) {
  const points = Array.from({ length: 3 }, () => [random() * 60 - 10, random() * 50 - 10]);
  points.push([points[2][0], random() * 30]); // a vertical segment
  return { points, radius: 1 + random() * 8, isEraser };
}

test("paintStroke paints and erases the pixels within the radius", () => {
  for (let seed = 0; seed < 50; seed++) {
    const random = createRandom(seed);
    const [brush, eraser] = [createStroke(random, false), createStroke(random, true)];
    const painted = paintStroke(undefined, brush, SIZE);
    assert.deepEqual(
      listPixels(painted),
      filterPixels(SIZE, (x, y) => isUnderStroke(brush, x, y)),
    );
    if (!painted) continue;
    const erased = paintStroke(painted, eraser, SIZE);
    const expected = filterPixels(
      SIZE,
      (x, y) => isUnderStroke(brush, x, y) && !isUnderStroke(eraser, x, y),
    );
    assert.deepEqual(listPixels(erased), expected);
    if (!erased) continue;
    const iou = expected.length / listPixels(painted).length;
    assert.deepEqual(computeOverlap(erased, painted), { iou, coveredFraction: 1 });
  }
});

test("resizeMask samples the nearest pixel", () => {
  const mask = paintStroke(undefined, createStroke(createRandom(1), false), SIZE);
  const sourcePixels = new Set(listPixels(mask));
  for (const scale of [0.5, 1, 3]) {
    const size = { width: SIZE.width * scale, height: SIZE.height * scale };
    const expected = filterPixels(size, (x, y) =>
      sourcePixels.has([x, y].map((value) => Math.floor((value + 0.5) / scale)).join()),
    );
    assert.deepEqual(listPixels(resizeMask(mask, size)), expected);
  }
});
