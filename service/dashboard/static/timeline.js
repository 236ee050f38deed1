// One channel over time: the running mean ± σ, and live traffic against it.

import { polyline, timeAxis, valueAxis } from "./axes.js";
import { html, svg } from "./dom.js";
import * as format from "./format.js";

const [HEIGHT, TOP, BOTTOM] = [280, 4, 256];

export const timelineLegend = ({ pinned, drift }) => [
  html("span", { class: "key running" }, "running"),
  pinned && html("span", { class: "key pinned" }, `version ${drift.reference_version}`),
  html("span", { class: "key live" }, "live traffic"),
];

const gaussian = (mean, variance) => (mean === null ? null : { mean, sigma: Math.sqrt(variance) });
const runningAt = (point) => gaussian(point.running_mean[0], point.running_var[0]);
const liveAt = (point) => gaussian(point.mean[0], point.var[0]);
const describe = (value) => (value ? format.meanAndSigma(value.mean, value.sigma) : format.NOTHING);

export function timeline({ layer, drift, channel, history, pinned }, width) {
  const current = gaussian(layer.running_mean[channel.index], layer.running_var[channel.index]);
  const served = pinned && drift.against === "statistics" && channel.score !== null ? referenceMean(channel, layer.config.eps) : null;
  const all = [current, gaussian(served, 0), ...history.points.flatMap((point) => [runningAt(point), liveAt(point)])];
  const extremes = all.filter(Boolean).flatMap(({ mean, sigma }) => [mean - sigma, mean + sigma]);
  const values = valueAxis(extremes, TOP, BOTTOM, width);
  if (!values) return "These values are too large to draw.";
  const { y, left } = values;
  const { x, steps, shapes } = timeAxis(history, left, width, BOTTOM);
  return {
    height: HEIGHT,
    shapes: [
      values.shapes,
      shapes,
      ribbon("running", runningCourse(steps, current, left, width), y),
      served !== null && svg("line", { class: "pinned", x1: left, x2: width, y1: y(served), y2: y(served) }),
      liveStretches(steps).map((stretch) => ribbon("live", stretch, y)),
      channel.drifted && !format.fillsWindow(drift.since, history.window) && onset(x(Date.parse(drift.since)), width),
    ],
    xs: steps.map((step) => step.middle),
    ys: [0],
    inspect(column) {
      const step = steps[column];
      return {
        mark: svg("line", { x1: step.middle, x2: step.middle, y1: TOP, y2: BOTTOM }),
        title: format.clock(step.time),
        facts: {
          Live: describe(liveAt(step)),
          Running: describe(runningAt(step)),
          Rows: format.count(step.samples),
          Version: format.count(step.version),
        },
      };
    },
  };
}

/** The mean of the version that serves the traffic, from the definitions of `mean_shift` and `std_ratio`. */
const referenceMean = (channel, eps) =>
  channel.mean - (channel.mean_shift * Math.sqrt(channel.var + eps)) / channel.std_ratio;

/** Statistics stay as they are through steps without a point. */
function runningCourse(steps, current, left, right) {
  if (!steps.length)
    return [
      [left, current],
      [right, current],
    ];
  const course = steps.flatMap((step, index) => {
    const resumes = steps[index + 1]?.start ?? right;
    return [[step.middle, runningAt(step)], ...(resumes > step.end ? [[resumes, runningAt(step)]] : [])];
  });
  return [[steps[0].start, runningAt(steps[0])], ...course, [right, runningAt(steps.at(-1))]];
}

/** Traffic, on the other hand, has gaps. */
function liveStretches(steps) {
  const stretches = [];
  for (const step of steps.filter(liveAt)) {
    if (stretches.at(-1)?.at(-1).end === step.start) stretches.at(-1).push(step);
    else stretches.push([step]);
  }
  return stretches.map((stretch) => [
    [stretch[0].start, liveAt(stretch[0])],
    ...stretch.map((step) => [step.middle, liveAt(step)]),
    [stretch.at(-1).end, liveAt(stretch.at(-1))],
  ]);
}

function ribbon(kind, course, y) {
  const edge = (sigmas) => course.map(([x, { mean, sigma }]) => [x, y(mean + sigmas * sigma)]);
  return svg(
    "g",
    { class: kind },
    svg("path", { class: "band", d: `${polyline([...edge(1), ...edge(-1).reverse()])}Z` }),
    svg("path", { class: "edges", d: polyline(edge(1)) + polyline(edge(-1)) }),
    svg("path", { class: "line", d: polyline(edge(0)) }),
  );
}

function onset(x, width) {
  const [offset, anchor] = x > width - 90 ? [-6, "end"] : [6, "start"];
  return svg(
    "g",
    { class: "onset" },
    svg("line", { x1: x, x2: x, y1: TOP, y2: BOTTOM }),
    svg("text", { x: x + offset, y: TOP + 10, "text-anchor": anchor }, "shift began"),
  );
}
