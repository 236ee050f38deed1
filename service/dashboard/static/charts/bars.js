// One number for each channel or layer, as bars from a level. Those that share a bar give it their range.

import { rectangle, roundTicks, scale, tickMark, valueAxis } from "./axes.js";
import { svg } from "../dom.js";

const TOP = 4;
const PIXELS_A_BAR = 4;

/**
 * `describe({first, last, least, most, peak})` gives a bar's {title, facts, choose?}, where `peak` is the index of its
 * greatest value. `classOf(first, last)` may colour it. The axis counts from `firstLabel`.
 */
export function bars({ values, level = 0, height = 150, firstLabel = 0, describe, classOf }, width) {
  const bottom = height - 24;
  const size = Math.ceil(values.length / (width / PIXELS_A_BAR));
  const groups = Array.from({ length: Math.ceil(values.length / size) }, (_, bar) => {
    const [first, members] = [bar * size, values.slice(bar * size, (bar + 1) * size)];
    const [least, most] = [Math.min(...members), Math.max(...members)];
    return { first, last: first + members.length - 1, least, most, peak: first + members.indexOf(most) };
  });
  const extremes = [level, ...groups.flatMap(({ least, most }) => [least, most])];
  const axis = valueAxis(extremes, TOP, bottom, width, Math.min(...extremes) === level ? level : -Infinity);
  if (!axis) return "These values are too large to draw.";
  const x = scale(-0.5, values.length - 0.5, axis.left, width);
  const xs = groups.map(({ first, last }) => x((first + last) / 2));
  const half = Math.min(18, 0.36 * (x(size) - x(0)));
  const paths = new Map();
  groups.forEach(({ first, last, least, most }, bar) => {
    const [top, foot] = [axis.y(Math.max(most, level)) - 0.5, axis.y(Math.min(least, level)) + 0.5];
    const kind = `bars ${classOf?.(first, last) || ""}`;
    paths.set(kind, (paths.get(kind) ?? "") + rectangle(xs[bar] - half, top, xs[bar] + half, foot));
  });
  const { ticks } = roundTicks(firstLabel, firstLabel + values.length - 0.5, Math.min(values.length - 0.5, width / 60));
  return {
    height,
    shapes: [
      axis.shapes,
      [...paths].map(([kind, d]) => svg("path", { class: kind, d })),
      ticks.map((tick) => x(tick - firstLabel) < width - 16 && tickMark(x(tick - firstLabel), bottom, tick)),
    ],
    xs,
    ys: [0],
    inspect: (bar) => ({
      mark: svg("line", { x1: xs[bar], x2: xs[bar], y1: TOP, y2: bottom }),
      ...describe(groups[bar]),
    }),
  };
}
