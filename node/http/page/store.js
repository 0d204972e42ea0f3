// The summary, the nodes and the checkpoints.

import { byId, cell, html, nameOf, numberCell, show } from "./dom.js";
import { UNKNOWN, age, bytes, count, sum } from "./format.js";
import { showTables } from "./tables.js";

const TONES = { up: "good", waiting: "warn", down: "bad", broken: "bad" };

function showSummary({ version, nodes, tables, draft_bytes, storage, follower }) {
  const up = nodes.filter((node) => node.state === "up");
  const saved = storage?.checkpoint_age_seconds ?? null;
  const unsaved = nodes[0].version === null ? UNKNOWN : "none"; // Only the lead knows.
  const tiles = [
    ["Version", count(nodes.some((node) => node.version !== null) ? version : null)],
    ["Nodes up", `${up.length} of ${nodes.length}`],
    ["Tables", count(tables.length)],
    ["Rows", count(sum(tables.map((table) => table.rows)))],
    ["Memory of tables", bytes(sum(tables.map((table) => table.bytes)))],
    ...(draft_bytes > 0 ? [["Being loaded", bytes(draft_bytes)]] : []),
    follower
      ? ["Lag", follower.lag_seconds > 0 ? age(follower.lag_seconds) : "none"]
      : ["Last checkpoint", saved === null ? unsaved : `${age(saved)} ago`],
  ];
  const tile = ([title, value]) => html("div", {}, html("dt", {}, title), html("dd", {}, value));
  show(byId("summary"), tiles.map(tile));
}

function memoryOf({ memory_used, memory_limit }) {
  if (memory_used === null) return UNKNOWN;
  return bytes(memory_used) + (memory_limit === null ? "" : ` of ${bytes(memory_limit)}`);
}

function nodeRow(node, index, nodes) {
  const role = index === 0 && nodes.length > 1 ? " lead" : "";
  return html(
    "tr",
    {},
    cell(nameOf(node.name), html("span", { class: "note" }, role)),
    cell(html("span", { class: `badge ${TONES[node.state]}` }, node.state)),
    cell(node.address || UNKNOWN),
    numberCell(count(node.version)),
    numberCell(memoryOf(node)),
  );
}

function describeTraining({ training, waiting_pushes, follower }) {
  if (follower) return "a read-only follower";
  if (training.mode !== "sync") {
    return waiting_pushes ? `async training, ${waiting_pushes} waiting for a round` : "async training";
  }
  return `sync training, ${training.grads_to_wait} pushes a round, ${waiting_pushes} waiting`;
}

function checkpointRow({ created, full, automatic, version, bytes: size }) {
  return html(
    "tr",
    {},
    cell(created.replace("T", " ").replace(/(\.\d+)?Z$/, " UTC")),
    cell((full ? "full" : "increment") + (automatic ? ", automatic" : "")),
    numberCell(count(version)),
    numberCell(bytes(size)),
  );
}

function checkpointNote({ storage, follower, nodes }) {
  if (follower) return `It serves ${follower.checkpoint}, ${age(follower.age_seconds)} old.`;
  if (nodes.every((node) => node.version === null)) return "No node can list them now.";
  if (!storage) return "This store is in memory only.";
  if (storage.checkpoint_count === null) return "They cannot be listed now.";
  if (storage.checkpoint_running) return "One is being written.";
  if (storage.checkpoint_count === 0) return "None yet.";
  const older = storage.checkpoint_count - storage.checkpoints.length;
  return older > 0 ? `And ${count(older)} older.` : "";
}

function showCheckpoints(store) {
  const { storage } = store;
  const checkpoints = storage?.checkpoints ?? [];
  byId("storage").textContent = storage
    ? `durability ${storage.durability}, ${bytes(storage.log_bytes)} of log`
    : "";
  byId("checkpoint-list").hidden = checkpoints.length === 0;
  show(byId("checkpoints"), checkpoints.map(checkpointRow));
  byId("checkpoint-note").textContent = checkpointNote(store);
}

export function showStore(store) {
  showSummary(store);
  show(byId("nodes"), store.nodes.map(nodeRow));
  byId("training").textContent = describeTraining(store);
  showCheckpoints(store);
  showTables(store.tables);
}

// What needs an operator, as sentences.
export function problemsOf({ nodes, storage, follower }) {
  const problems = nodes
    .filter((node) => node.state !== "up")
    .map((node) => `Node ${node.name} is ${node.state}: ${node.problem}`);
  if (nodes.some((node) => node.version === null)) {
    problems.push("Rows and memory count only the nodes that answer.");
  }
  if (storage?.checkpoint_error) {
    problems.push(`The latest checkpoint failed: ${storage.checkpoint_error}`);
  }
  if (follower?.problem) problems.push(`It cannot catch up: ${follower.problem}`);
  return problems;
}
