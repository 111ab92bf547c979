// The two kinds of plot. Their shapes are SVG that stretches to fit, and their labels are HTML that does not.

import { element, svgElement } from "./dom.js";

/** The length of time that a timeline shows. */
export const WINDOW_SECONDS = 60;

const SIZE = 100; // the width and the height of a plot, in its own units
const MAX_BAR_LABELS = 12;

/** Draws values against their `age` in seconds, as a filled line. A `value` of null leaves a gap. */
export function drawTimeline(plot, points) {
  const peak = Math.max(0, ...points.map((point) => point.value ?? 0));
  const top = roundUp(peak);
  const x = (point) => SIZE * (1 - point.age / WINDOW_SECONDS);
  const y = (point) => SIZE * (1 - point.value / top);

  const shapes = unbrokenRuns(points).flatMap((run) => {
    const start = run[0];
    const corners = run.map((point) => `L${x(point)},${y(point)}`).join("");
    return [
      svgElement("path", { class: "area", d: `M${x(start)},${SIZE}${corners}V${SIZE}Z` }),
      svgElement("path", { class: "line", d: `M${x(start)},${y(start)}${corners}` }),
    ];
  });
  draw(plot, shapes, labels("y-axis", [top, 0]), labels("x-axis", [`${WINDOW_SECONDS} s ago`, "now"]));
  plot.setAttribute("aria-label", `The peak of the last ${WINDOW_SECONDS} seconds is ${peak.toFixed(1)}.`);
}

/** Draws a bar for each draft position. Its `verified` and `accepted` are shares from 0 to 1. */
export function drawBars(plot, bars) {
  const width = SIZE / bars.length;
  const shapes = bars.flatMap((bar, index) =>
    ["verified", "accepted"].map((kind) => {
      const height = SIZE * bar[kind];
      const x = width * (index + 0.1);
      return svgElement("rect", { class: kind, x, y: SIZE - height, width: width * 0.8, height });
    }),
  );
  const labelEvery = Math.ceil(bars.length / MAX_BAR_LABELS);
  const positions = bars.map((_, index) => (index % labelEvery ? "" : index + 1));
  draw(plot, shapes, labels("y-axis", ["100%", 0]), labels("x-axis positions", positions));

  const shares = bars.map((bar) => `${Math.round(100 * bar.accepted)}%`);
  plot.setAttribute("aria-label", `Accepted at each position: ${shares.join(", ") || "nothing yet"}.`);
}

function draw(plot, shapes, yAxis, xAxis) {
  const grid = svgElement("path", { class: "grid", d: [0, SIZE / 2, SIZE].map((y) => `M0,${y}H${SIZE}`).join("") });
  const svg = svgElement("svg", { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none" }, grid, ...shapes);
  plot.replaceChildren(yAxis, svg, xAxis);
}

function labels(className, texts) {
  return element("div", className, ...texts.map((text) => element("span", "", text)));
}

/** Returns the stretches of points between those that have no value. */
function unbrokenRuns(points) {
  const runs = [[]];
  for (const point of points) {
    if (point.value === null) runs.push([]);
    else runs.at(-1).push(point);
  }
  return runs.filter((run) => run.length);
}

/** Returns a round number for the top of an axis, which is at least 1 and at least `value`. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return power * [1, 2, 3, 4, 6, 8, 10].find((factor) => factor * power >= value);
}
