// Throughput and latency, from the differences between readings of the node's counters.

import { byId } from "./dom.js";
import { compact, count, latency, sum } from "./format.js";
import { WINDOW_SECONDS, drawPlot, linearAxis, logAxis } from "./plot.js";

const METHODS = {
  reads: ["pull", "retrieve", "contains", "scan", "pull_dense"],
  changes: ["push", "assign", "remove"],
};
const KINDS = Object.keys(METHODS);

const THROUGHPUT = {
  lines: KINDS.map((kind) => ({
    label: kind,
    style: kind,
    valueOf: (point) => point[kind]?.ids ?? null,
  })),
  axisOf: linearAxis,
  format: compact,
};

const LATENCY = {
  lines: KINDS.flatMap((kind) => [
    { label: `${kind} p50`, style: kind, valueOf: (point) => point[kind]?.p50 ?? null },
    { label: "p99", style: `${kind} tail`, valueOf: (point) => point[kind]?.p99 ?? null },
  ]),
  axisOf: logAxis,
  format: latency,
};

let previous = null;
let points = [];

// Interpolates within a bucket, as Prometheus's histogram_quantile does.
export function quantile(fraction, bounds, counts) {
  let rank = fraction * sum(counts);
  if (rank === 0) return null;
  for (const [bucket, upper] of bounds.entries()) {
    const lower = bounds[bucket - 1] ?? 0;
    if (rank <= counts[bucket]) return lower + ((upper - lower) * rank) / counts[bucket];
    rank -= counts[bucket];
  }
  return bounds.at(-1);
}

function between(before, after, methods) {
  const growth = (read) =>
    sum(methods.map((name) => read(after.methods[name]) - read(before.methods[name])));
  const counts = after.methods.pull.counts.map((_, bucket) => growth((of) => of.counts[bucket]));
  const seconds = after.seconds - before.seconds;
  return {
    ids: growth((of) => of.ids) / seconds,
    calls: sum(counts) / seconds,
    errors: growth((of) => of.errors) / seconds,
    p50: quantile(0.5, after.bounds, counts),
    p99: quantile(0.99, after.bounds, counts),
  };
}

function describeLoad(reading, point) {
  const rate = (name) => sum(KINDS.map((kind) => point[kind]?.[name] ?? 0));
  const errors = rate("errors") > 0 ? `, ${compact(rate("errors"))} failing` : "";
  const connections = `${count(reading.connections)} connected`;
  return `${compact(rate("calls"))} calls a second${errors}, ${connections}`;
}

export function drawTraffic() {
  drawPlot(byId("throughput"), points, THROUGHPUT);
  drawPlot(byId("latency"), points, LATENCY);
}

// A null reading leaves a gap. So does a restart, after which the counters begin again.
export function showTraffic(reading) {
  const point = { seconds: performance.now() / 1000 };
  if (reading && previous?.start_time === reading.start_time) {
    for (const kind of KINDS) point[kind] = between(previous, reading, METHODS[kind]);
  }
  previous = reading;
  points = [...points.filter((old) => old.seconds >= point.seconds - WINDOW_SECONDS), point];
  byId("load").textContent = reading ? describeLoad(reading, point) : "";
  drawTraffic();
}
