// Helpers for the tests of the page's DOM-free modules.

import { computeColumnSpans } from "../../../../eovsam/server/annotation/static/masks.js";

/** Return a seeded generator of numbers in [0, 1), by the Park-Miller algorithm. */
export function createRandom(seed) {
  let value = ((seed + 1) * 2654435761) % 2147483647;
  return () => {
    value = (value * 48271) % 2147483647;
    return value / 2147483647;
  };
}

/** Return a mask's pixels as "x,y" strings, in column-major order. */
export function listPixels(mask) {
  const pixels = [];
  for (const [x, ys] of mask ? computeColumnSpans(mask) : []) {
    for (let index = 0; index < ys.length; index += 2) {
      for (let y = ys[index]; y < ys[index + 1]; y++) pixels.push(`${x},${y}`);
    }
  }
  return pixels;
}
