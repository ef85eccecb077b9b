// The entry point. Each imported module binds its event handlers and state listeners.

import "./attention-panel.js";
import "./class-panel.js";
import "./export-dialog.js";
import "./image-list.js";
import "./keyboard-shortcuts.js";
import "./object-panel.js";
import "./pointer-tools.js";
import "./status-bars.js";
import { storeTokenFromUrl } from "./api-client.js";
import { pollServer } from "./project-sync.js";

addEventListener("hashchange", storeTokenFromUrl);
storeTokenFromUrl();
pollServer();
