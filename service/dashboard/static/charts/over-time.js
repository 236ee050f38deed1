// What the charts over time share: their axes, the marks of incidents, and shapes that follow the steps.

import { polyline, rectangle, timeAxis, valueAxis } from "./axes.js";
import { svg } from "../dom.js";
import * as format from "../format.js";
import { partOf } from "../names.js";

const TOP = 8;
const AXIS_HEIGHT = 24;
const CUT_WIDTH = 26; // pixels for the time that is left out
const STRIP_HEIGHT = 4;
const NARROWEST = 3; // pixels, so that a minute's incident can be seen in a month
const END_OF_TIME = 8e15; // as far as a Date goes

/**
 * Each of `steps` has a `start` and an `end`. `during` is the time to show, if not theirs. `values` must fit the axis.
 * `draw(steps, y, bottom)` gets the steps with their pixels: `left`, `middle` and `right`. `facts(step)` reads one out.
 * `open` is called with the incident that someone chooses. The time up to `learntUntil` is shaded.
 * `leftOut` is a time for which a long incident has kept no steps.
 */
export function overTime(chart, width) {
  const { steps, incidents, during, learntUntil, height = 250, values, floor, label, draw, facts, open } = chart;
  const bottom = height - AXIS_HEIGHT;
  const axis = valueAxis(values, TOP, bottom, width, floor, label);
  if (!axis) return "These values are too large to draw.";
  const time = during ? timeAxis(...during, axis.left, width, bottom) : cutTimeAxis(chart, axis.left, width, bottom);
  const learnt = learntUntil && path("learnt", [rectangle(axis.left, 0, time.x(learntUntil), bottom)]);
  const shown = placed(steps, time.x);
  return {
    height,
    shapes: [learnt, axis.shapes, time.shapes, incidentMarks(incidents, time.x, bottom), draw(shown, axis.y, bottom)],
    xs: shown.map((step) => step.middle),
    ys: [0],
    inspect(column) {
      const step = shown[column];
      const overlaps = ({ start, end }) =>
        new Date(start) < new Date(step.end) && new Date(end ?? END_OF_TIME) > new Date(step.start);
      const incident = incidents.find(overlaps);
      return {
        mark: svg("line", { x1: step.middle, x2: step.middle, y1: TOP, y2: bottom }),
        title: format.span([step.start, step.end]),
        facts: { ...facts(step), Incident: incident?.reasons.join(", "), In: incident && partOf(incident) },
        choose: () => incident && open?.(incident),
      };
    },
  };
}

export const placed = (steps, x) =>
  steps.map((step) => {
    const [left, right] = [x(step.start), x(step.end)];
    return { ...step, left, right, middle: (left + right) / 2 };
  });

/** The time that is left out is cut out of the axis, so that it does not look like an outage. */
function cutTimeAxis({ steps, leftOut }, left, right, bottom) {
  const [from, to] = [Date.parse(steps[0].start), Date.parse(steps.at(-1).end)];
  const gaps = steps.slice(1).map((step, before) => [Date.parse(steps[before].end), Date.parse(step.start)]);
  const gap = gaps.find(([paused, resumed]) => leftOut && resumed > Math.max(paused, Date.parse(leftOut[0])));
  if (!gap) return timeAxis(from, to, left, right, bottom);
  const [paused, resumed] = gap;
  const cut = left + ((right - left - CUT_WIDTH) * (paused - from)) / (paused - from + to - resumed);
  const early = timeAxis(from, paused, left, cut, bottom);
  const late = timeAxis(resumed, to, cut + CUT_WIDTH, right, bottom);
  const [x, text] = [cut + CUT_WIDTH / 2, `${format.elapsed(paused, resumed)} not shown`];
  const mark = svg("text", { class: "cut", transform: `translate(${x + 4} ${bottom - 4}) rotate(-90)` }, text);
  return { x: (time) => (new Date(time) < resumed ? early : late).x(time), shapes: [early.shapes, late.shapes, mark] };
}

export const path = (kind, pieces) => svg("path", { class: kind, d: pieces.join("") });

/** A strip above the plot for each incident that reaches into it, and a shade down to `bottom`. */
export function incidentMarks(incidents, x, bottom = 0) {
  const spans = incidents.map(({ start, end }) => [x(start), x(end ?? END_OF_TIME)]);
  const visible = spans.filter(([start, end]) => start < x(END_OF_TIME) && end > x(-END_OF_TIME));
  const boxes = (depth) => visible.map(([start, end]) => rectangle(Math.min(start, end - NARROWEST), 0, end, depth));
  return svg("g", { class: "incidents" }, path("shade", boxes(bottom)), path("strip", boxes(STRIP_HEIGHT)));
}

/** The steps that pass a test, in runs without a gap. */
export function runs(steps, test) {
  const found = [];
  for (const step of steps.filter(test)) {
    if (step.left - found.at(-1)?.at(-1).right < 1) found.at(-1).push(step);
    else found.push([step]);
  }
  return found;
}

const level = (run, y) => run.flatMap((step) => [step.left, step.right].map((x) => [x, y(step)]));

/** A line that is level over each step's own time. It breaks off where `valueOf` gives null. */
export function stairs(kind, steps, valueOf, y) {
  const known = runs(steps, (step) => valueOf(step) !== null);
  return path(
    kind,
    known.map((run) => polyline(level(run, (step) => y(valueOf(step))))),
  );
}

/** The area between the two values that `rangeOf` gives, in the steps that have both. */
export function area(kind, steps, rangeOf, y) {
  const edge = (run, end) => level(run, (step) => y(rangeOf(step)[end]));
  const known = runs(steps, (step) => rangeOf(step)?.every((end) => end !== null));
  return path(
    kind,
    known.map((run) => `${polyline([...edge(run, 1), ...edge(run, 0).reverse()])}Z`),
  );
}
