// JSDoc types of the server's JSON, which mirror the Python models, and of edits.

/** @typedef {[x: number, y: number]} Point */
/** @typedef {[x0: number, y0: number, x1: number, y1: number]} Box */
/** @typedef {{size: [height: number, width: number], counts: string}} RleMask */
/** @typedef {{name: string, mask: RleMask}} NamedMask */
/** @typedef {NamedMask & {score: number}} PredictedObject */
/** @typedef {{width: number, height: number}} ImageSize */
/** @typedef {ImageSize & {sha256: string}} ImageFingerprint */

/**
 * @typedef {object} AnnotatedObject
 * @property {string} id
 * @property {string} name
 * @property {RleMask} mask
 * @property {number | null} score The model's score, or null if the user drew the object.
 * @property {NamedMask | null} origin The original suggestion, if the user corrected it.
 * @property {boolean} removed Marks a deleted suggestion.
 */

/**
 * @typedef {object} ImageAnnotations
 * @property {number} revision
 * @property {string[]} edit_ids The ids of the latest edits, oldest first.
 * @property {ImageFingerprint | null} photo The fingerprint of the image that was annotated.
 * @property {boolean} checked
 * @property {AnnotatedObject[]} objects
 */

/** @typedef {{item: AnnotatedObject, isStored: boolean}} VisibleObject */

/**
 * @typedef {object} ObjectChange Swapping `before` and `after` gives its inverse.
 * @property {VisibleObject | null} before The object as the user saw it, or null to add one.
 * @property {VisibleObject | null} after Null deletes a drawn object.
 */

/**
 * @typedef {object} Edit An atomic group of changes to one image.
 * @property {string} id Starts with the id of the page load that made it, and a hyphen.
 * @property {string} actionId Shared by an edit, its undos and its redos.
 * @property {string} imageKey
 * @property {number} baseRevision The saved revision that the user saw.
 * @property {string[]} pendingIds The unsaved edits that the user saw.
 * @property {ImageFingerprint} photoBefore The image that the stored masks must belong to.
 * @property {ImageFingerprint} photoAfter It differs only if the edit adopts a changed image.
 * @property {ObjectChange[]} changes
 * @property {boolean | null} checked The new value, or null to leave it unchanged.
 */

/**
 * @typedef {object} ExampleReference
 * @property {string} photo The image key.
 * @property {string} id The object's id in that image.
 */

/**
 * @typedef {object} ProjectClass
 * @property {string} name
 * @property {string[]} synonyms
 * @property {number} colour Index into the palette.
 * @property {ExampleReference[]} examples
 */

/** @typedef {{key: string, name: string, status: "new" | "edited" | "checked"}} ImageEntry */

/**
 * @typedef {object} Project
 * @property {string} id
 * @property {string} log_id Identifies the server's change log. It differs after a restart.
 * @property {number} cursor The length of the change log.
 * @property {string} directory_name
 * @property {ProjectClass[]} classes
 * @property {string[]} warnings
 * @property {number | null} threshold
 * @property {number} default_threshold
 * @property {boolean} is_interactive Whether the model has prompts, examples and attention maps.
 */

/** @typedef {{points: Point[], radius: number, isEraser: boolean}} BrushStroke */
/** @typedef {{data_url: string, min_value: number, max_value: number}} HeatmapResponse */

/**
 * @typedef {object} AttentionResponse
 * @property {string[]} colormap
 * @property {HeatmapResponse | null} attention
 * @property {HeatmapResponse} similarity
 */

/**
 * @typedef {object} ExportJob
 * @property {string} id
 * @property {"running" | "ready" | "failed" | "cancelled"} state
 * @property {number} total_image_count
 * @property {number} processed_image_count
 * @property {number} exported_image_count
 * @property {number} exported_object_count
 * @property {string[]} warnings
 * @property {string} error
 */

export {};
