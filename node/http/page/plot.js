// A line plot of the last two minutes, with the newest values in its legend.

import { html, show, svg } from "./dom.js";
import { UNKNOWN } from "./format.js";

export const WINDOW_SECONDS = 120;
const MARGIN = { left: 52, right: 6, top: 8, bottom: 20 };

// An axis has its ticks, and gives a value's height from 0 to 1.
export function linearAxis(values) {
  const highest = Math.max(4, ...values);
  const power = 10 ** Math.floor(Math.log10(highest / 4));
  const step = power * [1, 2, 5, 10].find((factor) => 4 * factor * power >= highest);
  const steps = Math.ceil(highest / step);
  return {
    ticks: Array.from({ length: steps + 1 }, (_, index) => index * step),
    height: (value) => value / (steps * step),
  };
}

export function logAxis(values) {
  const exponents = values.map(Math.log10);
  const low = Math.floor(Math.min(-4, ...exponents));
  const high = Math.ceil(Math.max(-2, ...exponents));
  return {
    ticks: Array.from({ length: high - low + 1 }, (_, index) => 10 ** (low + index)),
    height: (value) => (Math.log10(value) - low) / (high - low),
  };
}

// A null lifts the pen. Each stretch starts with a dot, so that a lone value shows.
function outline(points, valueOf, x, y) {
  const moves = points.map((point, index) => {
    const value = valueOf(point);
    if (value === null) return "";
    const wasDown = index > 0 && valueOf(points[index - 1]) !== null;
    const place = `${x(point.seconds).toFixed(1)} ${y(value).toFixed(1)}`;
    return wasDown ? `L${place}` : `M${place}h0`;
  });
  return moves.join("");
}

function legendEntry({ label, style, valueOf }, newest, format) {
  const value = newest ? valueOf(newest) : null;
  const stroke = svg("svg", {}, svg("path", { class: `line ${style}`, d: "M1 4H15" }));
  return html("li", {}, stroke, label, html("b", {}, value === null ? UNKNOWN : format(value)));
}

// Each of `lines` has a label, a style, and `valueOf(point)`. Each point has its `seconds`.
export function drawPlot(container, points, { lines, axisOf, format }) {
  const values = lines.flatMap((line) => points.map(line.valueOf));
  const axis = axisOf(values.filter((value) => value !== null));
  const plot = svg("svg", { class: "plot", "aria-hidden": "true" });
  const legend = html("ul", { class: "legend" });
  container.replaceChildren(plot, legend);

  const size = plot.getBoundingClientRect();
  const [right, bottom] = [size.width - MARGIN.right, size.height - MARGIN.bottom];
  const now = points.at(-1)?.seconds ?? 0;
  const x = (seconds) => right - ((now - seconds) / WINDOW_SECONDS) * (right - MARGIN.left);
  const y = (value) => bottom - axis.height(value) * (bottom - MARGIN.top);
  const label = (text, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, text);

  for (const tick of axis.ticks) {
    plot.append(
      svg("line", { x1: MARGIN.left, x2: right, y1: y(tick), y2: y(tick) }),
      label(format(tick), MARGIN.left - 6, y(tick) + 4, "end"),
    );
  }
  plot.append(
    label("2 min ago", MARGIN.left, bottom + 16, "start"),
    label("1 min ago", x(now - 60), bottom + 16, "middle"),
    label("now", right, bottom + 16, "end"),
    ...lines.map(({ style, valueOf }) =>
      svg("path", { class: `line ${style}`, d: outline(points, valueOf, x, y) }),
    ),
  );
  show(legend, lines.map((line) => legendEntry(line, points.at(-1), format)));
}
