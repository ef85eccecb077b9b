// The virtualized list of images, and uploads by file picker, paste, or drag and drop.

/** @import { ImageEntry } from "./types.js" */
import { trackActivity } from "./actions.js";
import { coalesceCalls, getErrorMessage, isConnectionError, sendRequest } from "./api-client.js";
import {
  createElement,
  createIcon,
  createSpan,
  formatCount,
  getElement,
  getTypedElement,
  renderList,
  showNotification,
} from "./dom.js";
import { openImage, syncProject } from "./project-sync.js";
import { addStateListener, countCheckedImages, getImageIndex, state } from "./state.js";

/** @typedef {{file: File, path: string}} Upload The path includes any dropped directories. */

const ROW_HEIGHT_PIXELS = 60;
const STATUS_LABELS = { new: "", edited: "Edited", checked: "Checked" };
const scroller = getElement("image-scroller");
const imageList = getElement("image-list");
const fileInput = getTypedElement("file-input", HTMLInputElement);
const directoryInput = getTypedElement("directory-input", HTMLInputElement);
const uploadErrorDialog = getTypedElement("upload-error-dialog", HTMLDialogElement);
/** @type {Map<string, string>} Object URLs by image key; "" if the thumbnail failed to load. */
const thumbnailUrls = new Map();

/** Return the rows in the scroll viewport, and a few on either side. */
function getVisibleRows() {
  const startIndex = Math.max(Math.floor(scroller.scrollTop / ROW_HEIGHT_PIXELS) - 2, 0);
  const rowCount = Math.ceil(scroller.clientHeight / ROW_HEIGHT_PIXELS) + 5;
  return state.images.slice(startIndex, startIndex + rowCount).map((image, offset) => ({
    ...image,
    index: startIndex + offset,
    isOpen: image.key === state.imageKey,
  }));
}

/** Load one missing thumbnail. Rendering it triggers the next. */
const loadNextThumbnail = coalesceCalls(async () => {
  const imageKey = getVisibleRows().find(({ key }) => !thumbnailUrls.has(key))?.key;
  if (!imageKey) return;
  try {
    const blob = await sendRequest("GET", "thumbnail", { image_key: imageKey });
    thumbnailUrls.set(imageKey, URL.createObjectURL(blob));
  } catch (error) {
    if (isConnectionError(error)) return;
    thumbnailUrls.set(imageKey, "");
  }
  renderRows();
});

/** @param {ImageEntry & {index: number, isOpen: boolean}} row */
function createImageRow({ key, name, status, index, isOpen }) {
  const button = createElement(
    "button",
    {
      className: "image-row",
      title: name,
      ariaPressed: String(isOpen),
      onclick: () => openImage(key),
    },
    createSpan("thumbnail"),
    createSpan(
      "caption",
      createSpan("name", name.slice(name.lastIndexOf("/") + 1)),
      createSpan(
        status === "checked" ? "detail success" : "detail",
        status === "checked" && createIcon("check"),
        createSpan("", STATUS_LABELS[status]),
      ),
    ),
  );
  button.dataset.rowKey = key;
  button.style.top = `${index * ROW_HEIGHT_PIXELS}px`;
  return button;
}

function renderRows() {
  const rows = getVisibleRows();
  renderList(imageList, rows, createImageRow);
  for (const [index, { key }] of rows.entries()) {
    const thumbnail = imageList.children[index].children[0];
    const src = thumbnailUrls.get(key);
    if (src && !thumbnail.firstChild) thumbnail.append(createElement("img", { src, alt: "" }));
  }
  loadNextThumbnail();
}

/**
 * Upload files one at a time, open the first that the server accepts, and list the refused ones.
 * @param {Upload[]} uploads
 */
async function uploadImages(uploads) {
  /** @type {string | null} */
  let firstImageKey = null;
  const errors = [];
  for (const [index, { file, path }] of uploads.entries()) {
    try {
      const request = sendRequest("POST", "images", { name: path }, file);
      const activityText = `Adding photo ${index + 1} of ${uploads.length}…`;
      const imageKey = await trackActivity(activityText, request);
      firstImageKey ??= imageKey;
    } catch (error) {
      errors.push(`${path} was not added. ${file.size ? getErrorMessage(error) : "It is empty."}`);
    }
  }
  await syncProject();
  if (firstImageKey) openImage(firstImageKey);
  if (!errors.length) return;
  const errorList = getElement("upload-errors");
  errorList.append(...errors.map((message) => createElement("li", {}, message)));
  const countText = formatCount(errorList.children.length, "file");
  getElement("upload-error-title").textContent = `${countText} could not be added`;
  uploadErrorDialog.showModal();
}

/** @type {(file: File) => boolean} */
const isImageFile = (file) =>
  /^[^.].*\.(jpe?g|jfif|jp2|png|bmp|gif|tiff?|webp|avif|p[pg]m|hei[cf])$/i.test(file.name);

/** @type {(file: File) => Upload} */
const createUpload = (file) => ({ file, path: file.webkitRelativePath || file.name });

/** @type {(a: Upload, b: Upload) => number} */
const comparePaths = (a, b) => a.path.localeCompare(b.path);

/**
 * Collect the image files under a dropped entry, recursively.
 * @param {FileSystemEntry} entry
 * @returns {Promise<Upload[]>}
 */
async function collectImageFiles(entry) {
  if (entry.isFile) {
    const fileEntry = /** @type {FileSystemFileEntry} */ (entry);
    const file = await new Promise((resolve, reject) => fileEntry.file(resolve, reject));
    return isImageFile(file) ? [{ file, path: entry.fullPath.slice(1) }] : [];
  }
  const reader = /** @type {FileSystemDirectoryEntry} */ (entry).createReader();
  const files = [];
  while (true) {
    /** @type {FileSystemEntry[]} */
    const batch = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!batch.length) return files.sort(comparePaths);
    for (const child of batch) files.push(...(await collectImageFiles(child)));
  }
}

/**
 * Upload the files selected in a file input, and reset it.
 * @param {HTMLInputElement} input
 * @param {(file: File) => boolean} shouldUpload
 */
function uploadSelectedFiles(input, shouldUpload) {
  const files = [...(input.files ?? [])].filter(shouldUpload).map(createUpload).sort(comparePaths);
  if (files.length) uploadImages(files);
  else showNotification("There is no photo in that folder.");
  input.value = "";
}

uploadErrorDialog.onclose = () => getElement("upload-errors").replaceChildren();
fileInput.onchange = () => uploadSelectedFiles(fileInput, () => true);
directoryInput.onchange = () => uploadSelectedFiles(directoryInput, isImageFile);
getElement("add-images").onclick = getElement("choose-files").onclick = () => fileInput.click();
getElement("choose-directory").onclick = () => directoryInput.click();
document.onpaste = ({ clipboardData }) => {
  if (clipboardData?.files.length) uploadImages([...clipboardData.files].map(createUpload));
};
document.ondragover = document.ondragleave = (event) => {
  event.preventDefault();
  document.body.classList.toggle("drag-over", event.type === "dragover");
};
document.ondrop = async (event) => {
  event.preventDefault();
  document.body.classList.remove("drag-over");
  const droppedFiles = [...(event.dataTransfer?.items ?? [])].map((item) => {
    const entry = item.webkitGetAsEntry();
    if (entry?.isDirectory) return collectImageFiles(entry);
    const file = item.getAsFile();
    return file ? [createUpload(file)] : [];
  });
  uploadImages((await Promise.all(droppedFiles)).flat());
};

let lastScrolledImageKey = "";

function renderImageSidebar() {
  const imageCount = state.images.length;
  const checkedCount = countCheckedImages();
  getElement("directory-name").textContent = state.project?.directory_name || "Photos";
  getElement("checked-summary").textContent = imageCount
    ? `${checkedCount} of ${imageCount} checked`
    : "No photos yet";
  Object.assign(getElement("checked-progress"), { max: imageCount || 1, value: checkedCount });
  imageList.style.height = `${imageCount * ROW_HEIGHT_PIXELS}px`;
  if (lastScrolledImageKey !== state.imageKey && getImageIndex() >= 0) {
    const rowTop = getImageIndex() * ROW_HEIGHT_PIXELS;
    scroller.scrollTop = Math.max(
      Math.min(scroller.scrollTop, rowTop),
      rowTop + ROW_HEIGHT_PIXELS - scroller.clientHeight,
    );
    lastScrolledImageKey = state.imageKey;
  }
  renderRows();
}

scroller.onscroll = renderRows;
addStateListener(renderImageSidebar);
