// The class list with its object counts, and the threshold slider.

import { addClasses, enqueueTask, listClass, removeClass } from "./actions.js";
import { coalesceCalls, sendRequest } from "./api-client.js";
import {
  createElement,
  createIcon,
  createSpan,
  formatCount,
  getElement,
  getTypedElement,
  renderList,
} from "./dom.js";
import {
  addStateListener,
  areSuggestionsCurrent,
  findClass,
  getClassColor,
  getClasses,
  getVisibleObjects,
  state,
  updateState,
} from "./state.js";

/**
 * @typedef {object} ClassRow
 * @property {string} name
 * @property {string[]} synonyms
 * @property {string} color
 * @property {number} objectCount
 * @property {number} exampleCount
 * @property {boolean} isListed False for a name that occurs only on stored objects.
 * @property {boolean} isActive Whether new objects get this class.
 * @property {boolean} hasCurrentSuggestions Whether a count of 0 means that the model found none.
 */

const classInput = getTypedElement("class-input", HTMLInputElement);
const thresholdSlider = getTypedElement("threshold", HTMLInputElement);

/**
 * Create a color swatch, which is hollow for a suggestion.
 * @param {string} color
 * @param {boolean} isSuggested
 */
export function createSwatch(color, isSuggested = false) {
  const swatch = createSpan(isSuggested ? "swatch suggested" : "swatch");
  swatch.style.setProperty("--swatch-color", color);
  return swatch;
}

/**
 * Create the button that removes a list row.
 * @param {string} label
 * @param {() => unknown} onclick
 */
export const createRemoveButton = (label, onclick) =>
  createElement(
    "button",
    { className: "remove", title: label, ariaLabel: label, onclick },
    createIcon("close"),
  );

/**
 * Toggle whether new objects get this class.
 * @param {string} name
 */
export const toggleActiveClass = (name) =>
  updateState({ activeClassName: state.activeClassName === name ? null : name });

/**
 * @param {ClassRow} row
 * @param {number} index
 */
function createClassRow(row, index) {
  const { name, objectCount, exampleCount, isListed } = row;
  const isMissing = row.hasCurrentSuggestions && !objectCount;
  const button = createElement(
    "button",
    {
      className: "row",
      ariaPressed: String(row.isActive),
      title: isListed
        ? `${row.synonyms.join(" | ")}\nClick to give new objects this name`
        : "Click to list it",
      onclick: () => (isListed ? toggleActiveClass(name) : enqueueTask(() => listClass(name))),
    },
    createSwatch(row.color),
    createSpan("name", name),
    exampleCount > 0 && createSpan("detail", formatCount(exampleCount, "example"), " ·"),
    !isListed && createSpan("detail", "not listed ·"),
    createSpan(
      isMissing ? "detail warning" : "detail",
      isMissing ? "not found" : objectCount ? String(objectCount) : "",
    ),
    isListed && index < 9 && createElement("kbd", {}, String(index + 1)),
  );
  return createElement(
    "li",
    {},
    button,
    isListed && createRemoveButton(`Remove ${name}`, () => removeClass(name)),
  );
}

function renderClassPanel() {
  const objectsByName = Map.groupBy(
    getVisibleObjects(),
    ({ item }) => findClass(item.name)?.name ?? item.name,
  );
  const unlistedNames = [...objectsByName.keys()].filter((name) => !findClass(name));
  const hasCurrentSuggestions = areSuggestionsCurrent() && !state.annotations?.checked;
  const rows = [...getClasses().map(({ name }) => name), ...unlistedNames].map((name) => ({
    name,
    synonyms: findClass(name)?.synonyms ?? [],
    color: getClassColor(name),
    objectCount: objectsByName.get(name)?.length ?? 0,
    exampleCount: findClass(name)?.examples.length ?? 0,
    isListed: Boolean(findClass(name)),
    isActive: name === state.activeClassName,
    hasCurrentSuggestions,
  }));
  renderList(getElement("class-list"), rows, createClassRow);
  if (state.revealedClassName) {
    const index = rows.findIndex(({ name }) => name === state.revealedClassName);
    getElement("class-list").children[index]?.scrollIntoView({ block: "nearest" });
    updateState({ revealedClassName: null });
  }
  const presentCount = rows.filter((row) => row.objectCount).length;
  getElement("class-summary").textContent =
    hasCurrentSuggestions && rows.length ? `${presentCount} of ${rows.length} in this photo` : "";
  thresholdSlider.value = String(state.threshold);
  getTypedElement("threshold-value", HTMLOutputElement).value = state.threshold.toFixed(2);
}

getElement("class-form").onsubmit = (event) => {
  event.preventDefault();
  const text = classInput.value;
  classInput.blur();
  addClasses(text, () => {
    if (classInput.value === text) classInput.value = "";
  });
};

// Errors are ignored: the stored threshold only sets the slider's value at the next page load.
const saveThreshold = coalesceCalls(() =>
  sendRequest("PUT", "threshold", {}, { threshold: state.threshold }).catch(() => {}),
);

thresholdSlider.oninput = () => {
  updateState({ threshold: thresholdSlider.valueAsNumber });
};
thresholdSlider.onchange = saveThreshold;

addStateListener(renderClassPanel);
