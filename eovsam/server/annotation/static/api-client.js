// The HTTP client for /api/page, and its token handling.

import { getTypedElement } from "./dom.js";
import { state } from "./state.js";

/** @typedef {Record<string, string>} Query */

const TOKEN_STORAGE_KEY = "eovsam-token";
const loginDialog = getTypedElement("login-dialog", HTMLDialogElement);
const loginForm = getTypedElement("login-form", HTMLFormElement);
const tokenInput = getTypedElement("token-input", HTMLInputElement);

/** A failed request. */
class ApiError extends Error {
  /**
   * @param {string} message Text for the user.
   * @param {number} status The HTTP status code, or 0 if the server is unreachable.
   */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/**
 * Return whether `error` is a failed request with one of the given status codes.
 * @param {unknown} error
 * @param {number[]} statusCodes
 */
export const hasStatus = (error, statusCodes) =>
  error instanceof ApiError && statusCodes.includes(error.status);

/**
 * Return whether the server was unreachable or rejected the token.
 * @param {unknown} error
 */
export const isConnectionError = (error) => hasStatus(error, [0, 401]);

/**
 * Return whether the server failed or timed out, so that the same request may succeed later.
 * @param {unknown} error
 */
export const isRetryable = (error) =>
  hasStatus(error, [408]) || (error instanceof ApiError && error.status >= 500);

/**
 * Return the message of a caught value.
 * @param {unknown} error
 */
export const getErrorMessage = (error) => (error instanceof Error ? error.message : String(error));

/** Move a token from the URL fragment to `localStorage`. */
export function storeTokenFromUrl() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  localStorage.setItem(TOKEN_STORAGE_KEY, token);
  history.replaceState(null, "", location.pathname + location.search);
}

loginForm.onsubmit = (event) => {
  event.preventDefault();
  const token = tokenInput.value.trim().split("#token=").at(-1) ?? ""; // accepts the full link too
  localStorage.setItem(TOKEN_STORAGE_KEY, token);
  loginForm.reset();
  loginDialog.close();
};

/**
 * Send a request. Rejects with an `ApiError`, and opens the login dialog on status 401.
 * @param {"GET" | "POST" | "PUT" | "DELETE"} method
 * @param {string} path Relative to /api/page/.
 * @param {Query} [query]
 * @param {object} [payload] A `Blob` is sent as is, and anything else as JSON.
 * @returns {Promise<any>} The parsed JSON, or a `Blob` for any other content type.
 */
export async function sendRequest(method, path, query = {}, payload = undefined) {
  const token = localStorage.getItem(TOKEN_STORAGE_KEY);
  /** @type {Record<string, string>} */
  const headers = { "X-Project": state.project?.id ?? "" };
  if (token) headers.Authorization = `Bearer ${token.replace(/[^!-~]/g, "")}`;
  let body;
  if (payload instanceof Blob) {
    headers["Content-Type"] = "application/octet-stream";
    body = payload;
  } else if (payload) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(payload);
  }
  const url = `api/page/${path}?${new URLSearchParams(query)}`;
  let response;
  let content;
  try {
    response = await fetch(url, { method, headers, body });
    const isJson = response.headers.get("Content-Type") === "application/json";
    content = await (isJson ? response.json() : response.blob());
  } catch {
    throw new ApiError("eovsam is not answering. Is it still running?", 0);
  }
  if (response.ok) return content;
  if (response.status === 401) {
    if (token === localStorage.getItem(TOKEN_STORAGE_KEY)) loginDialog.showModal();
    throw new ApiError("This page needs its token.", 401);
  }
  if (response.status === 413) throw new ApiError("It is too large.", 413);
  const defaultMessage = "Something went wrong in eovsam. Its terminal says more.";
  throw new ApiError(content.detail ?? defaultMessage, response.status);
}

/**
 * Wrap `task` so that all calls made while it runs cause a single rerun.
 * @param {() => Promise<unknown>} task
 * @returns {() => Promise<void>} Its promise settles when the last run has finished.
 */
export function coalesceCalls(task) {
  /** @type {Promise<void> | null} */
  let activeRun = null;
  let isRunRequested = false;
  async function runWhileRequested() {
    try {
      while (isRunRequested) {
        isRunRequested = false;
        await task();
      }
    } finally {
      activeRun = null;
    }
  }
  return () => {
    isRunRequested = true;
    activeRun ??= Promise.resolve().then(runWhileRequested);
    return activeRun;
  };
}
