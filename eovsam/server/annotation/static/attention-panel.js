// The attention and similarity heatmaps of the selected object, each with a colorbar.

/** @import { AttentionResponse, HeatmapResponse } from "./types.js" */
import { coalesceCalls, getErrorMessage, sendRequest } from "./api-client.js";
import { createElement, createSpan, getElement } from "./dom.js";
import {
  addStateListener,
  getClasses,
  getSelectedObject,
  hasImageChanged,
  state,
  updateState,
} from "./state.js";

const container = getElement("heatmaps");
const caption = getElement("heatmap-caption");
/** @type {string | null} Identifies the image, object and class list of the displayed heatmaps. */
let displayedKey = null;

/**
 * Create one heatmap's figure. A click toggles the heatmap in the viewport.
 * @param {string} title
 * @param {HeatmapResponse} heatmap
 * @param {string[]} colormap
 * @param {(value: number) => string} formatValue
 */
function createFigure(title, heatmap, colormap, formatValue) {
  const image = createElement("img", { src: heatmap.data_url, alt: `${title} map` });
  const toggleHeatmap = () =>
    updateState({ heatmapImage: state.heatmapImage === image ? null : image });
  const colorbar = createSpan("colorbar");
  colorbar.style.background = `linear-gradient(to right, ${colormap.join()})`;
  return createElement(
    "figure",
    {},
    createElement("figcaption", {}, title),
    createElement("button", { title: "Show it large", onclick: toggleHeatmap }, image),
    colorbar,
    createSpan(
      "detail",
      createSpan("", formatValue(heatmap.min_value)),
      createSpan("", formatValue(heatmap.max_value)),
    ),
  );
}

const loadHeatmaps = coalesceCalls(async () => {
  const requestedKey = displayedKey;
  const item = getSelectedObject()?.item;
  if (!item) return;
  const { name, mask } = item;
  try {
    const query = { image_key: state.imageKey };
    const payload = { target: { name, mask }, threshold: state.threshold };
    /** @type {AttentionResponse} */
    const response = await sendRequest("POST", "model/attention", query, payload);
    if (requestedKey !== displayedKey) return;
    const { colormap, attention, similarity } = response;
    container.replaceChildren(
      createFigure("Similarity", similarity, colormap, (value) => value.toFixed(2)),
    );
    caption.textContent = `The brighter an area, the more it looks like “${name}” to the model.`;
    if (!attention) return;
    container.prepend(
      createFigure("Attention", attention, colormap, (value) => `${value.toFixed(1)}×`),
    );
    caption.textContent = `Left: where the model looked to name this object. Right: what looks like “${name}”. Brighter is more.`;
  } catch (error) {
    if (requestedKey === displayedKey) caption.textContent = getErrorMessage(error);
  }
});

function renderAttentionPanel() {
  for (const button of container.querySelectorAll("button")) {
    button.ariaPressed = String(button.firstChild === state.heatmapImage);
  }
  const item = getSelectedObject()?.item;
  const key =
    item && state.tool === "select" && !hasImageChanged()
      ? JSON.stringify([state.imageKey, item.id, item.name, getClasses()])
      : null;
  if (key === displayedKey) return;
  displayedKey = key;
  container.replaceChildren();
  updateState({ heatmapImage: null });
  if (!key) {
    caption.textContent = "";
  } else if (!state.project?.is_interactive) {
    caption.textContent = "This model has no attention maps.";
  } else {
    caption.textContent = "Drawing the heat maps…";
    loadHeatmaps();
  }
}

addStateListener(renderAttentionPanel);
