// Tests of two clients that edit, undo and redo through an unreliable network.

import assert from "node:assert/strict";
import { test } from "node:test";
import { setImmediate as yieldToEventLoop } from "node:timers/promises";
import {
  assignSuggestionIds,
  buildAcceptances,
  buildCorrection,
  buildDeletion,
  buildInsertion,
  ConflictError,
  invertEdit,
  listVisibleObjects,
} from "../../../../eovsam/server/annotation/static/annotations.js";
import { EditQueue } from "../../../../eovsam/server/annotation/static/edit-queue.js";
import { paintStroke } from "../../../../eovsam/server/annotation/static/masks.js";
import { createRandom, listPixels } from "./helpers.js";

const PHOTO = { width: 1000, height: 20, sha256: "0" };
const IMAGE_KEYS = ["a.jpg", "b.jpg"];
const OBJECT_SPACING = 20;
const PREDICTION_COUNT = 3;

/** Each true object is a disc at its own index, so the tests can tell which one a mask shows. */
const buildMask = (index, radius) =>
  paintStroke(undefined, { points: [[(index + 0.5) * OBJECT_SPACING, 10]], radius }, PHOTO);
const getTrueIndex = ({ mask }) =>
  Math.floor(Number.parseInt(listPixels(mask)[0], 10) / OBJECT_SPACING);
const describeObjects = (items) => items.map((item) => `${getTrueIndex(item)} ${item.name}`).sort();
const predictObjects = (radius) =>
  Array.from({ length: PREDICTION_COUNT }, (_, index) => ({
    name: "cat",
    mask: buildMask(index, radius),
    score: 0.9,
  }));

/** The compare-and-swap of `AnnotationStore.save_annotations`. */
class MockServer {
  files = Object.fromEntries(
    IMAGE_KEYS.map((key) => [
      key,
      { revision: 0, edit_ids: [], photo: null, checked: false, objects: [] },
    ]),
  );
  writes = [];

  saveUpdate(imageKey, { edit_id: editId, base_revision: baseRevision, ...content }) {
    const before = this.files[imageKey];
    if (baseRevision !== before.revision || before.edit_ids.includes(editId)) return before;
    const after = {
      ...content,
      revision: baseRevision + 1,
      edit_ids: [...before.edit_ids, editId],
    };
    this.writes.push({ editId, before, after });
    this.files[imageKey] = after;
    return after;
  }

  describeImage(imageKey = IMAGE_KEYS[0]) {
    return describeObjects(this.files[imageKey].objects.filter((item) => !item.removed));
  }
}

/** One tab. `radius` stands for its threshold, which changes the masks slightly. */
class Client {
  imageKey = IMAGE_KEYS[0];
  undoStack = [];
  redoStack = [];
  /** By edit id: the edit, and the objects that were displayed before and after it. */
  records = new Map();
  rejectedActionIds = new Set();

  constructor(server, radius, transmit = async (handleRequest) => handleRequest()) {
    this.suggestions = assignSuggestionIds(predictObjects(radius), []);
    this.queue = new EditQueue({
      loadAnnotations: (key) => transmit(() => structuredClone(server.files[key])),
      saveUpdate: (key, update) =>
        transmit(() => structuredClone(server.saveUpdate(key, update)), update),
      classifyError: (error) => error.outcome ?? assert.fail(error),
      onEnqueued: (edit) => this.records.set(edit.id, { edit }),
      onDequeued() {},
      onRejected: ({ actionId }) => this.rejectedActionIds.add(actionId),
      onChanged() {},
    });
  }

  async synchronize() {
    await this.queue.flush();
    for (const key of IMAGE_KEYS) await this.queue.refreshAnnotations(key);
    return this;
  }

  getObjects = (key = this.imageKey) =>
    listVisibleObjects(this.queue.getAnnotations(key), this.suggestions);
  describeView = (key) => describeObjects(this.getObjects(key).map(({ item }) => item));

  enqueueEdit(edit) {
    const viewBefore = this.describeView(edit.imageKey);
    this.queue.enqueue(edit);
    const record = this.records.get(this.queue.pendingEdits.at(-1).id);
    Object.assign(record, { viewBefore, viewAfter: this.describeView(edit.imageKey) });
  }

  commitChanges(changes, checked = null) {
    const edit = this.queue.createEdit(this.imageKey, PHOTO, changes, checked);
    this.enqueueEdit(edit);
    this.undoStack.push(edit);
    this.redoStack = [];
  }

  renameObject = (index, name) =>
    this.commitChanges([buildCorrection(this.getObjects()[index], { name })]);
  deleteObject = (index) => this.commitChanges([buildDeletion(this.getObjects()[index])]);
  checkImage = () => this.commitChanges(buildAcceptances(this.getObjects()), true);

  stepHistory(source, destination, transform) {
    const edit = source.pop();
    try {
      if (edit) this.enqueueEdit(transform(edit));
      if (edit) destination.push(edit);
    } catch (error) {
      if (!(error instanceof ConflictError)) throw error;
    }
  }

  undoAction = () => this.stepHistory(this.undoStack, this.redoStack, invertEdit);
  redoAction = () => this.stepHistory(this.redoStack, this.undoStack, (edit) => edit);
}

async function createSession() {
  const server = new MockServer();
  return [
    server,
    await new Client(server, 6).synchronize(),
    await new Client(server, 7).synchronize(),
  ];
}

test("a suggestion keeps its id when the threshold changes its mask", () => {
  const previous = assignSuggestionIds(predictObjects(6), []);
  const current = assignSuggestionIds(predictObjects(7).slice(1), previous);
  assert.deepEqual(
    current.map(({ id }) => id),
    previous.slice(1).map(({ id }) => id),
  );
});

test("undoing a rename after another client's check restores the name", async () => {
  const [server, first, second] = await createSession();
  first.renameObject(0, "dog");
  await first.synchronize();
  (await second.synchronize()).checkImage();
  await second.synchronize();
  first.undoAction();
  await first.synchronize();
  assert.deepEqual(server.describeImage(), ["0 cat", "1 cat", "2 cat"]);
});

test("undoing a repeated check keeps the other client's objects", async () => {
  const [server, ...clients] = await createSession();
  for (const client of clients) client.checkImage();
  clients[1].undoAction();
  for (const client of clients) await client.synchronize();
  assert.deepEqual(server.describeImage(), ["0 cat", "1 cat", "2 cat"]);
  assert.equal(server.files[IMAGE_KEYS[0]].checked, true);
});

test("a correction at another threshold replaces the accepted suggestion", async () => {
  const [server, first, second] = await createSession();
  first.checkImage();
  second.renameObject(0, "dog");
  for (const client of [first, second]) await client.synchronize();
  assert.deepEqual(server.describeImage(), ["0 dog", "1 cat", "2 cat"]);
});

test("an edit that always fails holds back only the edits that depend on it", async () => {
  const server = new MockServer();
  const client = await new Client(server, 6, async (handleRequest, update) => {
    if (update?.objects.some(({ name }) => name === "fails")) throw { outcome: "retry" };
    return handleRequest();
  }).synchronize();
  client.renameObject(0, "fails");
  client.renameObject(1, "dog");
  client.checkImage();
  await client.synchronize();
  assert.deepEqual(server.describeImage(), ["1 dog"]);
  assert.equal(client.queue.failedEdits.size, 2);
});

/** Run random actions while requests and replies are delayed and dropped. */
async function simulateSession(seed, clientCount) {
  const [random, server, deliveries] = [createRandom(seed), new MockServer(), []];
  const chooseIndex = (items) => Math.floor(random() * items.length);
  let isReliable = true;
  async function deliverMessage() {
    if (isReliable) return;
    await new Promise((resolve) => deliveries.push(resolve));
    if (random() < 0.1) throw { outcome: random() < 0.5 ? "offline" : "retry" };
  }
  async function transmit(handleRequest) {
    await deliverMessage();
    const reply = handleRequest();
    await deliverMessage();
    return reply;
  }
  const clients = [6, 7]
    .slice(0, clientCount)
    .map((radius) => new Client(server, radius, transmit));
  for (const client of clients) await client.synchronize();
  isReliable = false;
  const activeFlushes = new Map();
  let drawnCount = 0;
  for (let step = 0; step < 40; step++) {
    const client = clients[chooseIndex(clients)];
    client.imageKey = IMAGE_KEYS[Number(random() < 0.2)];
    const objects = client.getObjects();
    const { checked } = client.queue.getAnnotations(client.imageKey);
    const actions = [
      () => objects.length && client.renameObject(chooseIndex(objects), `name${step}`),
      () => objects.length && client.deleteObject(chooseIndex(objects)),
      () => {
        const mask = buildMask(PREDICTION_COUNT + drawnCount++, 5);
        client.commitChanges([buildInsertion({ name: `name${step}`, mask })]);
      },
      () => (checked ? client.commitChanges([], false) : client.checkImage()),
      () => client.queue.refreshAnnotations(client.imageKey).catch(() => {}),
      client.undoAction,
      client.undoAction,
      client.redoAction,
    ];
    actions[chooseIndex(actions)]();
    if (!activeFlushes.has(client)) {
      activeFlushes.set(
        client,
        client.queue.flush().then(() => activeFlushes.delete(client)),
      );
    }
    for (let count = random() * 10; count > 1 && deliveries.length; count--) {
      deliveries.splice(chooseIndex(deliveries), 1)[0]();
      await yieldToEventLoop();
    }
  }
  isReliable = true;
  for (const resolve of deliveries) resolve();
  await Promise.all(activeFlushes.values());
  for (const client of [...clients, ...clients]) await client.synchronize();
  return { server, clients };
}

/** Assert that a write changed only what its author saw, in the way that its author saw. */
function assertWriteMatchesView({ before, after }, { edit, viewBefore, viewAfter }, client) {
  const [oldView, newView] = [before, after].map((annotations) =>
    describeObjects(listVisibleObjects(annotations, client.suggestions).map(({ item }) => item)),
  );
  const indices = after.objects.map(getTrueIndex);
  assert.equal(new Set(indices).size, indices.length, "an object is stored twice");
  const subtract = (items, others) => items.filter((item) => !others.includes(item));
  const actualChange = [subtract(oldView, newView), subtract(newView, oldView)];
  const declaredChange = ["before", "after"].map((side) =>
    describeObjects(
      edit.changes.map((change) => change[side]?.item).filter((item) => item && !item.removed),
    ),
  );
  const expectedChange = [
    subtract(declaredChange[0], declaredChange[1]),
    subtract(declaredChange[1], declaredChange[0]),
  ];
  assert.deepEqual(actualChange, expectedChange, "an edit changed other objects");
  if (edit.checked) {
    assert.deepEqual(newView, viewBefore, "a check stored objects that were not shown");
    assert.deepEqual(newView, viewAfter);
  }
}

test("interleaved clients never lose, duplicate or overwrite work", async () => {
  let rejectionCount = 0;
  for (let seed = 0; seed < 150; seed++) {
    const { server, clients } = await simulateSession(seed, 2);
    const writtenIds = server.writes.map(({ editId }) => editId);
    assert.equal(new Set(writtenIds).size, writtenIds.length, `seed ${seed}: applied twice`);
    for (const client of clients) {
      const unwrittenActionIds = new Set();
      for (const [id, record] of client.records) {
        const { actionId } = record.edit;
        const write = server.writes.find(({ editId }) => editId === id);
        if (write) {
          assert.ok(!unwrittenActionIds.has(actionId), `seed ${seed}: undid an unsaved edit`);
          assertWriteMatchesView(write, record, client);
        } else {
          assert.ok(client.rejectedActionIds.has(actionId), `seed ${seed}: lost an edit silently`);
          unwrittenActionIds.add(actionId);
        }
      }
      for (const key of IMAGE_KEYS) {
        assert.deepEqual(client.queue.getAnnotations(key), server.files[key]);
      }
      rejectionCount += client.rejectedActionIds.size;
    }
  }
  assert.ok(rejectionCount > 100, "the sessions must include conflicts");
});

test("one client has no conflicts, and undoing everything restores the start", async () => {
  for (let seed = 0; seed < 50; seed++) {
    const { server, clients } = await simulateSession(seed, 1);
    const [client] = clients;
    while (client.undoStack.length) client.undoAction();
    await client.synchronize();
    assert.equal(client.rejectedActionIds.size, 0, `seed ${seed}`);
    for (const { checked, objects } of Object.values(server.files)) {
      assert.deepEqual({ checked, objects }, { checked: false, objects: [] }, `seed ${seed}`);
    }
  }
});
