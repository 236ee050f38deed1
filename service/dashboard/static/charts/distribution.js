// One channel's values over those that it is compared with, as shares of all rows, the missing ones included.

import { polyline, rectangle, roundTicks, scale, tickMark, valueAxis } from "./axes.js";
import { legendKey } from "./chart.js";
import { svg } from "../dom.js";
import * as format from "../format.js";

const [HEIGHT, TOP, BOTTOM] = [250, 4, 226];
const BINS = 28;
const TRIMMED = 0.02; // of the values at each end; far ones among them go into the outermost bins
const MISSING_WIDTH = 84;

/** Each side is {name, kind, mean, var, missing_rate, quantiles}, where `kind` is its class. */
export const distributionLegend = (sides) =>
  sides.map(({ name, kind, quantiles, mean }) =>
    legendKey(kind, [name.toLowerCase(), !quantiles && mean !== null && " (bell curve from mean and σ)"]),
  );

function extent({ quantiles, mean, var: variance }) {
  if (!quantiles) return mean === null ? [] : [-3, 3].map((sigmas) => mean + sigmas * Math.sqrt(variance));
  const trimmed = Math.floor(TRIMMED * quantiles.length);
  const [low, high] = [quantiles[trimmed], quantiles.at(-1 - trimmed)];
  const reach = (high - low) / 2 || Infinity;
  return [Math.max(quantiles[0], low - reach), Math.min(quantiles.at(-1), high + reach)];
}

/** The share of the values below `bound`. Between two quantiles they are taken to lie evenly. */
function shareBelow({ quantiles, mean, var: variance }, bound) {
  if (!quantiles) {
    const z = (bound - mean) / Math.sqrt(variance) || 0;
    return 1 / (1 + Math.exp(-1.5976 * z - 0.070566 * z ** 3)); // the normal distribution's, to 0.0002
  }
  const next = quantiles.findIndex((value) => value >= bound);
  if (next <= 0) return next ? 1 : 0;
  return (next - 0.5 + (bound - quantiles[next - 1]) / (quantiles[next] - quantiles[next - 1])) / quantiles.length;
}

function percentages(values, edges) {
  if (values.mean === null) return edges.slice(1).map(() => 0);
  const below = [0, ...edges.slice(1, -1).map((edge) => shareBelow(values, edge)), 1];
  return below.slice(1).map((share, bin) => 100 * (share - below[bin]) * (1 - (values.missing_rate ?? 0)));
}

export function distribution(sides, width) {
  if (!sides.length) return "No values were kept.";
  const ends = sides.flatMap(extent);
  const [least, most] = ends.length ? [Math.min(...ends), Math.max(...ends)] : [0, 0];
  const margin = Math.max((most - least) / (BINS - 1) / 2, Math.abs(most) * 1e-9) || 1;
  const [from, to] = [least - margin, most + margin];
  if (!Number.isFinite(to - from)) return "These values are too large to draw.";
  const edges = Array.from({ length: BINS + 1 }, (_, edge) => from + ((to - from) * edge) / BINS);
  const heights = sides.map((side) => percentages(side, edges));
  const missing = sides.map((side) => 100 * (side.missing_rate ?? 0));
  const right = missing.some(Boolean) ? width - MISSING_WIDTH : width;

  // A column that is wholly missing must not flatten the curves, so those bars have a scale of their own.
  const tallest = Math.max(...heights.flat()) || 100;
  const { y, left, shapes } = valueAxis(
    [0, tallest * 1.08],
    TOP,
    BOTTOM,
    right,
    0,
    (tick, step) => `${format.number(tick, step)}%`,
  );
  const x = scale(from, to, left, right);
  const outline = (bins) => [
    [left, BOTTOM],
    ...bins.flatMap((height, bin) => [bin, bin + 1].map((edge) => [x(edges[edge]), y(height)])),
    [right, BOTTOM],
  ];
  const missingBar = (side) => {
    const [start, top] = [right + 16 + 34 * side, y((tallest * missing[side]) / 100)];
    const label = svg(
      "text",
      { x: start + 10, y: top - 5, "text-anchor": "middle" },
      format.share(missing[side] / 100),
    );
    return [
      svg("path", { class: "density", d: rectangle(start, top, start + 20, BOTTOM) }),
      missing[side] > 0 && label,
    ];
  };
  const { step, ticks } = roundTicks(from, to, (right - left) / 70);
  const xs = [...edges.slice(1).map((edge, bin) => x((edges[bin] + edge) / 2)), ...(right < width ? [right + 43] : [])];
  return {
    height: HEIGHT,
    shapes: [
      shapes,
      ticks.map((tick) => x(tick) < right - 16 && tickMark(x(tick), BOTTOM, format.number(tick, step))),
      right < width && tickMark(right + 43, BOTTOM, "missing"),
      sides.map(({ kind }, side) =>
        svg(
          "g",
          { class: kind },
          svg("path", { class: "density", d: polyline(outline(heights[side])) }),
          right < width && missingBar(side),
        ),
      ),
    ],
    xs,
    ys: [0],
    inspect(bin) {
      const share = (side, at) => format.share(bin < BINS ? heights[at][bin] / 100 : side.missing_rate);
      return {
        mark: svg("line", { x1: xs[bin], x2: xs[bin], y1: TOP, y2: BOTTOM }),
        title: binName(edges, bin),
        facts: Object.fromEntries(sides.map((side, at) => [side.name, share(side, at)]).reverse()),
      };
    },
  };
}

function binName(edges, bin) {
  if (bin === BINS) return "Missing";
  const [from, to] = [edges[bin], edges[bin + 1]].map((edge) => format.number(edge, edges[1] - edges[0]));
  if (bin === 0) return `Below ${to}`;
  return bin === BINS - 1 ? `From ${from}` : `${from} to ${to}`;
}
