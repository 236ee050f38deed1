// One measure, or the number of rows, step by step within what is usual.

import { polyline, rectangle } from "./axes.js";
import { legendKey } from "./chart.js";
import { svg } from "../dom.js";
import * as format from "../format.js";
import { area, overTime, path, runs, stairs } from "./over-time.js";

const DOTS_APART = 6; // pixels between steps, from which each gets a dot
const ZOOM_ROOM = 0.4; // of the usual steps' extent, on each side

const MEASURES = {
  missing_share: "share of missing values",
  commonest_share: "share of the commonest value",
  zero_share: "share of zeros",
  same_share: "share of one value",
  value_share: "share of",
  rare_share: "share of rare values",
  new_share: "share of new values",
  correlation: "rank correlation with",
  gap: "median, less that of",
  percentile_10: "10th percentile",
  middle: "level",
  percentile_90: "90th percentile",
  mean: "mean",
  width: "width, 10th to 90th percentile",
  sigma: "σ",
  low_tail: "lowest values",
  high_tail: "highest values",
  decimals: "decimal places",
  served_mean: "mean in the statistics",
  served_sigma: "σ in the statistics",
};

export const measureName = (measure, of) => [MEASURES[measure], of].filter(Boolean).join(" ");

const usualName = (measure) => (measure.startsWith("served") ? "The traffic’s" : "Usual");

export const courseLegend = (measure) => [
  legendKey(measure === "rows" ? "usual" : "usual-range", usualName(measure).toLowerCase()),
  measure !== "rows" && legendKey("unusual dot", "unusual step"),
  legendKey("incidents", "incident"),
];

/** A value of a measure. It has the digits that tell it from one that is `resolution` away. */
export function written(measure, value, resolution) {
  if (measure === "rows") return value === null ? format.NOTHING : format.count(Math.round(value));
  return measure.endsWith("_share") ? format.share(value) : format.number(value, resolution);
}

export function writtenRange(measure, [low, high]) {
  const ends = [low, high].filter((end) => end !== null).map((end) => written(measure, end, high - low || Infinity));
  return [...new Set(ends)].join(" to ");
}

/**
 * Takes what `overTime` does. Each step also has {value, usual, unusual}, and one that stands for several has their
 * `range`. With `zoomed`, a wild value does not flatten the others.
 */
export function course({ measure, zoomed = false, ...frame }, width) {
  const measured = frame.steps.filter((step) => step.value !== null);
  const isRows = measure === "rows";
  if (!measured.length && !isRows) return "No step could be measured in this way.";
  const [least, most] = extent(measured, isRows, zoomed);
  const label = (tick, step) => (isRows && tick % 1 ? "" : written(measure, tick, step));
  const floor = isRows || measure.endsWith("_share") ? 0 : -Infinity;
  function draw(steps, unbounded) {
    const y = (value) => unbounded(Math.max(least, Math.min(most, value)));
    if (isRows) return columns(steps, y);
    const unbroken = steps.map((step, place) => ({ ...step, right: steps[place + 1]?.left ?? step.right }));
    const band = area("usual-range", unbroken, (step) => step.usual, y);
    return [band, line(steps, y, width / steps.length >= DOTS_APART), beyond(measure, steps, least, most, y, width)];
  }
  const facts = ({ value, usual, range }) => ({
    [isRows ? "Rows" : "Value"]: written(measure, value, usual[1] - usual[0] || Infinity),
    "Its steps": range && writtenRange(measure, range),
    [usualName(measure)]: writtenRange(measure, usual),
  });
  return overTime({ ...frame, values: [least, most], floor, label, draw, facts }, width);
}

function extent(steps, isRows, zoomed) {
  const ends = (some) => {
    const values = some.flatMap((step) => [step.value, ...step.usual, ...(step.range ?? [])]).filter((x) => x !== null);
    return [Math.min(...values), Math.max(...values)];
  };
  const [least, most] = ends(steps);
  if (isRows) return [0, Math.max(most, 1)];
  const [low, high] = ends(steps.filter((step) => !step.unusual));
  const room = ZOOM_ROOM * (high - low);
  return zoomed && room > 0 ? [Math.max(least, low - room), Math.min(most, high + room)] : [least, most];
}

/** A step without neighbours has no line, so it gets a dot even where there is no room for all. */
function line(steps, y, hasRoomForDots) {
  const stretches = runs(steps, (step) => step.value !== null);
  const place = (step) => [step.middle, y(step.value)];
  const dot = (step) => `${polyline([place(step)])}h0`;
  const lines = stretches.map((run) => polyline(run.map(place)));
  const dotted = stretches.filter((run) => hasRoomForDots || run.length === 1).flat();
  const unusual = stretches.flat().filter((step) => step.unusual);
  const dots = [path("dots plain", dotted.map(dot)), path("dots unusual", unusual.map(dot))];
  const band = area("band", steps, (step) => step.range, y);
  return svg("g", { class: "measure" }, band, path("line", lines), dots);
}

/** Names the farthest value on each side that the zoom leaves out. */
function beyond(measure, steps, least, most, y, width) {
  const inOrder = steps.filter((step) => step.value !== null).sort((a, b) => a.value - b.value);
  const outside = [inOrder[0], inOrder.at(-1)].filter((step) => step && (step.value < least || step.value > most));
  return outside.map(({ middle, value }) => {
    const [offset, anchor] = middle > width / 2 ? [-14, "end"] : [14, "start"];
    const place = { class: "beyond", x: middle + offset, y: y(value) + 4, "text-anchor": anchor };
    return svg("text", place, `${value > most ? "↑" : "↓"} ${written(measure, value)}`);
  });
}

function columns(steps, y) {
  const column = ({ left, right, value, unusual }) => {
    const end = Math.max(left + 1, right - (right - left > 4 ? 1 : 0));
    return rectangle(left, y(value) - (unusual ? 2 : 0), end, y(0)); // so that a silent step shows too
  };
  const [short, plain] = [steps.filter((step) => step.unusual), steps.filter((step) => !step.unusual)];
  const usual = stairs("usual", steps, (step) => step.usual[0], y);
  return [path("bars", plain.map(column)), path("bars unusual", short.map(column)), usual];
}
