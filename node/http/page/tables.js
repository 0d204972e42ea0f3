// The list of tables. All are sorted and filtered, but only the first are drawn.

import { byId, cell, html, nameOf, numberCell, show, svg } from "./dom.js";
import { bytes, count } from "./format.js";

const PAGE_ROWS = 50;
const MOST_BARS = 48;

// The fullest shard over the mean, as in `embank status`.
const balanceOf = ({ rows, shard_rows }) =>
  rows === 0 ? 1 : (shard_rows.reduce((a, b) => Math.max(a, b)) * shard_rows.length) / rows;

// With many shards, a bar stands for the fullest of several.
function shardBars({ shard_rows }) {
  const group = Math.ceil(shard_rows.length / MOST_BARS);
  const bars = [];
  for (let first = 0; first < shard_rows.length; first += group) {
    bars.push(Math.max(...shard_rows.slice(first, first + group)));
  }
  const fullest = Math.max(1, ...bars);
  const outline = bars.map((rows, x) => {
    const height = Math.max(0.05, rows / fullest).toFixed(2);
    return `M${x} 1v-${height}h0.8v${height}z`;
  });
  const frame = { viewBox: `0 0 ${Math.max(8, bars.length)} 1`, preserveAspectRatio: "none" };
  const title = `${shard_rows.length} shards, with rows: ${shard_rows.map(count).join("; ")}`;
  return svg(
    "svg",
    { class: "shards", role: "img", ...frame },
    svg("title", {}, title),
    svg("path", { d: outline.join("") }),
  );
}

const textColumn = (title, key) => ({ title, key, cell: (table) => cell(key(table)) });
const numberColumn = (title, key, format) => ({
  title,
  key,
  isNumber: true,
  cell: (table) => numberCell(format(key(table))),
});

const COLUMNS = [
  { title: "Name", key: (table) => table.name, cell: (table) => cell(nameOf(table.name)) },
  numberColumn("Rows", (table) => table.rows, count),
  numberColumn("Memory", (table) => table.bytes, bytes),
  numberColumn("Steps", (table) => table.steps, count),
  numberColumn("Dim", (table) => table.dim, count),
  textColumn("Type", (table) => table.dtype),
  textColumn("Optimizer", (table) => table.optimizer),
  textColumn("Devices", (table) => table.devices),
  {
    title: "Shards",
    key: (table) => table.shard_rows.length,
    cell: (table) => cell(shardBars(table)),
  },
  numberColumn("Balance", balanceOf, (balance) => balance.toFixed(2)),
];

const collator = new Intl.Collator("en", { numeric: true });
let tables = [];
let order = { column: COLUMNS[1], descending: true };
let mostRows = PAGE_ROWS;

function compare(a, b) {
  const [first, second] = [a, b].map(order.column.key);
  const rising = typeof first === "number" ? first - second : collator.compare(first, second);
  return (order.descending ? -rising : rising) || collator.compare(a.name, b.name);
}

function draw() {
  const wanted = byId("filter").value.toLowerCase();
  const matches = tables.filter((table) => table.name.toLowerCase().includes(wanted));
  const shown = matches.sort(compare).slice(0, mostRows);
  const row = (table) => html("tr", {}, ...COLUMNS.map((column) => column.cell(table)));
  show(byId("tables"), shown.map(row));

  const part = shown.length < tables.length ? `${count(shown.length)} of ` : "";
  byId("table-count").textContent = tables.length ? part + count(tables.length) : "none yet";
  byId("more").hidden = shown.length === matches.length;
  COLUMNS.forEach((column, index) => {
    const heading = byId("table-headings").children[index];
    if (column !== order.column) heading.removeAttribute("aria-sort");
    else heading.setAttribute("aria-sort", order.descending ? "descending" : "ascending");
  });
}

function heading(column) {
  const button = html("button", { type: "button" }, column.title);
  button.addEventListener("click", () => {
    order = { column, descending: column === order.column ? !order.descending : column.isNumber };
    draw();
  });
  return html("th", { class: column.isNumber ? "number" : "" }, button);
}

byId("table-headings").append(...COLUMNS.map(heading));
byId("filter").addEventListener("input", () => {
  mostRows = PAGE_ROWS;
  draw();
});
byId("more").addEventListener("click", () => {
  mostRows *= 2;
  draw();
});

export function showTables(newest) {
  tables = newest;
  draw();
}
