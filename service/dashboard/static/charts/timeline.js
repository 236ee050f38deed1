// One channel over time: the running mean ± σ, and live traffic against it.

import { rectangle } from "./axes.js";
import { legendKey } from "./chart.js";
import { svg } from "../dom.js";
import * as format from "../format.js";
import { area, overTime, path, stairs } from "./over-time.js";

export const timelineLegend = ({ pinned, history: { explanation } }) => [
  explanation.baseline && legendKey("usual", "baseline"),
  legendKey("running", "running"),
  pinned && legendKey("pinned", `version ${explanation.statistics.version}`),
  legendKey("live", "live"),
];

const gaussian = (mean, variance) => (mean === null ? null : { mean, var: variance });
const oneSigma = (values) => values && [-1, 1].map((side) => values.mean + side * Math.sqrt(values.var));

export function timeline({ layer, channel, history, pinned, route, incidents, during, steps: grid }, width) {
  const { baseline, statistics } = history.explanation;
  const runningAt = (point) => gaussian(point.running_mean[0], point.running_var[0]);
  const current = gaussian(layer.running_mean[channel.index], layer.running_var[channel.index]);
  let running = history.points.length || route.until ? null : current; // they stay until the next point
  const steps = grid.map(({ start, end, point }) => {
    running = point ? runningAt(point) : running;
    return { start, end, point, running, live: point ? gaussian(point.mean[0], point.var[0]) : null };
  });
  const levels = { usual: baseline?.mean ?? null, pinned: pinned ? statistics.mean : null };
  const extremes = steps.flatMap((step) => [step.running, step.live].filter(Boolean).flatMap(oneSigma));
  const isAllMissing = (step) => step.point?.samples > 0 && !step.live;
  const draw = (steps, y, bottom) => [
    path(
      "gap",
      steps.filter(isAllMissing).map(({ left, right }) => rectangle(left, 0, right, bottom)),
    ),
    ["running", "live"].map((kind) => {
      const band = area("band", steps, (step) => oneSigma(step[kind]), y);
      return svg(
        "g",
        { class: kind },
        band,
        stairs("line", steps, (step) => step[kind]?.mean ?? null, y),
      );
    }),
    Object.entries(levels).map(([kind, mean]) => stairs(kind, steps, () => mean, y)),
  ];
  const whyNone = ({ point }) => (point?.all_samples ? "of another pin" : "no traffic");
  const facts = (step) => ({
    Live: step.live ? format.moments(step.live) : isAllMissing(step) ? "all missing" : whyNone(step),
    Running: step.running && format.moments(step.running),
    Rows: format.count(step.point?.samples ?? 0),
    Version: step.point && format.count(step.point.version),
  });
  const values = [...extremes, ...Object.values(levels).filter((mean) => mean !== null)];
  if (!extremes.length) return "Nothing was recorded in this window.";
  return overTime({ steps, incidents, during, values, draw, facts }, width);
}
