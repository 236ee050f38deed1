// One channel over time: the running mean ± σ, and live traffic against it.

import { polyline, rectangle, timeAxis, valueAxis } from "./axes.js";
import { html, svg } from "./dom.js";
import * as format from "./format.js";

const [HEIGHT, TOP, BOTTOM] = [250, 4, 226];
const NARROWEST = 3; // pixels, so that a lone batch can be seen

export const timelineLegend = ({ pinned, history: { explanation } }) => [
  explanation.baseline && html("span", { class: "key usual" }, "baseline"),
  html("span", { class: "key running" }, "running"),
  pinned && html("span", { class: "key pinned" }, `version ${explanation.statistics.version}`),
  html("span", { class: "key live" }, "live"),
];

const gaussian = (mean, variance) => (mean === null ? null : { mean, sigma: Math.sqrt(variance) });
const runningAt = (point) => gaussian(point.running_mean[0], point.running_var[0]);
const liveAt = (point) => gaussian(point.mean[0], point.var[0]);
const describe = (value) => format.meanAndSigma(value.mean, value.sigma);

export function timeline({ layer, channel, history, change, pinned }, width) {
  const { baseline, statistics } = history.explanation;
  const current = gaussian(layer.running_mean[channel.index], layer.running_var[channel.index]);
  const levels = Object.entries({ usual: baseline?.mean ?? null, pinned: pinned ? statistics.mean : null }).filter(
    ([, mean]) => mean !== null,
  );
  const all = [current, ...history.points.flatMap((point) => [runningAt(point), liveAt(point)])];
  const extremes = all.filter(Boolean).flatMap(({ mean, sigma }) => [mean - sigma, mean + sigma]);
  const values = valueAxis([...extremes, ...levels.map(([, mean]) => mean)], TOP, BOTTOM, width);
  if (!values) return "These values are too large to draw.";
  const { y, left } = values;
  const { x, steps, shapes } = timeAxis(history, left, width, BOTTOM);
  const gaps = steps.filter((step) => step.samples && !liveAt(step));
  const began = change.since && !change.maybe_earlier && x(Date.parse(change.since));
  return {
    height: HEIGHT,
    shapes: [
      values.shapes,
      shapes,
      svg("path", { class: "gap", d: gaps.map(({ start, end }) => rectangle(start, TOP, end, BOTTOM)).join("") }),
      ribbon("running", runningCourse(steps, current, left, width), y),
      levels.map(([kind, mean]) => svg("line", { class: kind, x1: left, x2: width, y1: y(mean), y2: y(mean) })),
      liveStretches(steps).map((stretch) => ribbon("live", stretch, y)),
      began > left && onset(began, width),
    ],
    xs: steps.map((step) => step.middle),
    ys: [0],
    inspect(column) {
      const step = steps[column];
      return {
        mark: svg("line", { x1: step.middle, x2: step.middle, y1: TOP, y2: BOTTOM }),
        title: format.span(step.span),
        facts: {
          Live: liveAt(step) ? describe(liveAt(step)) : step.samples ? "all missing" : "no traffic",
          Running: describe(runningAt(step)),
          Rows: format.count(step.samples),
          Version: format.count(step.version),
        },
      };
    },
  };
}

/** A point has the statistics at its end. They stay as they are until the next point starts. */
function runningCourse(steps, current, left, right) {
  const course = steps.flatMap((step, index) => [
    [step.start, runningAt(steps[index - 1] ?? step)],
    [step.end, runningAt(step)],
  ]);
  return steps.length ? [...course, [right, runningAt(steps.at(-1))]] : [left, right].map((x) => [x, current]);
}

/** Traffic, on the other hand, has gaps. Each value is level over its own time, and says nothing about another. */
function liveStretches(steps) {
  const stretches = [];
  for (const step of steps.filter(liveAt)) {
    if (step.start - stretches.at(-1)?.at(-1).end < NARROWEST) stretches.at(-1).push(step);
    else stretches.push([step]);
  }
  return stretches.map((stretch) => {
    const course = stretch.flatMap((step) => [step.start, step.end].map((x) => [x, liveAt(step)]));
    course[0][0] = Math.min(course[0][0], course.at(-1)[0] - NARROWEST);
    return course;
  });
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
    svg("text", { x: x + offset, y: TOP + 10, "text-anchor": anchor }, "began"),
  );
}
