// DOM helpers. Strings always become text nodes, so user input is never parsed as HTML.

/** @typedef {Node | string | false} Child Falsy children are skipped. */

const NOTIFICATION_DURATION_MS = 7000;

/**
 * Return the element with the given id. Throws if it is missing, or not an instance of `type`.
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} type
 */
export function getTypedElement(id, type) {
  const element = document.getElementById(id);
  if (!(element instanceof type)) throw new TypeError(`#${id} is not an ${type.name}`);
  return element;
}

/**
 * Return the element with the given id. Throws if it is missing.
 * @param {string} id
 */
export const getElement = (id) => getTypedElement(id, HTMLElement);

/**
 * Return the button with the given id. Throws if it is missing.
 * @param {string} id
 */
export const getButton = (id) => getTypedElement(id, HTMLButtonElement);

/**
 * Create an HTML element.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  for (const child of children) if (child) element.append(child);
  return element;
}

/**
 * Create a `<span>`.
 * @param {string} className
 * @param {Child[]} children
 */
export const createSpan = (className, ...children) =>
  createElement("span", { className }, ...children);

/**
 * Create an `<svg>` that references a symbol in icons.svg.
 * @param {string} symbolId
 */
export function createIcon(symbolId) {
  const [svg, use] = ["svg", "use"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  use.setAttribute("href", `icons.svg#${symbolId}`);
  svg.append(use);
  return svg;
}

/**
 * Format a count with a regular noun, as in "1 edit" or "2 edits".
 * @param {number} count
 * @param {string} noun
 */
export const formatCount = (count, noun) =>
  `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;

/** @type {WeakMap<Element, string>} */
const renderedJsonByContainer = new WeakMap();

/**
 * Rebuild a container's children only if `rows` changed, to preserve clicks in progress.
 * The focus moves to the new button with the same `data-row-key`, or else at the same index.
 * @template Row
 * @param {Element} container
 * @param {Row[]} rows JSON-serializable data.
 * @param {(row: Row, index: number) => Node} createRow
 */
export function renderList(container, rows, createRow) {
  const json = JSON.stringify(rows);
  if (renderedJsonByContainer.get(container) === json) return;
  renderedJsonByContainer.set(container, json);
  const getButtons = () => [...container.querySelectorAll("button")];
  const focusedButton = getButtons().find((button) => button === document.activeElement);
  const focusIndex = focusedButton ? getButtons().indexOf(focusedButton) : -1;
  container.replaceChildren(...rows.map(createRow));
  if (!focusedButton) return;
  const buttons = getButtons();
  const { rowKey } = focusedButton.dataset;
  const sameRow = rowKey && buttons.find((button) => button.dataset.rowKey === rowKey);
  (sameRow || buttons[Math.min(focusIndex, buttons.length - 1)])?.focus({ preventScroll: true });
}

/**
 * Show a temporary message, unless it is already visible. At most three are shown at once.
 * @param {string} message
 */
export function showNotification(message) {
  const container = getElement("notifications");
  if ([...container.children].some((child) => child.textContent === message)) return;
  const notification = createElement("div", {}, message);
  container.replaceChildren(...[...container.children].slice(-2), notification);
  setTimeout(() => notification.remove(), NOTIFICATION_DURATION_MS);
}
