// Scales, ticks and their labels.

import { svg } from "./dom.js";
import * as format from "./format.js";

export const CHARACTER_WIDTH = 6.6;
const TIME_STEPS = [
  5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400, 172800, 604800, 1209600,
].map((seconds) => seconds * 1000);
const SEAM_MS = 2000; // traffic is filed under the second of its flush, so a steady stream can skip one
const DAY_MS = 86_400_000;
const SHORTEST_SPAN_MS = 30_000;

export const scale = (from, to, start, end) => (value) => start + ((value - from) / (to - from)) * (end - start);

export const polyline = (points) => `M${points.map(([x, y]) => `${x.toFixed(1)},${y.toFixed(1)}`).join("L")}`;

export const rectangle = (left, top, right, bottom) =>
  `${polyline([
    [left, top],
    [right, top],
    [right, bottom],
    [left, bottom],
  ])}Z`;

function multiples(step, from, to) {
  const first = Math.ceil(from / step);
  return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, index) => (first + index) * step);
}

export function roundTicks(from, to, most) {
  const least = (to - from) / most;
  const step = [1, 2, 5, 10]
    .map((factor) => factor * 10 ** Math.floor(Math.log10(least)))
    .find((step) => step >= least);
  return { step, ticks: multiples(step, from, to) };
}

/** A vertical axis that covers `values`. The plot begins at `left`, beside its labels. */
export function valueAxis(values, top, bottom, right, floor = -Infinity) {
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const margin = Math.max((most - least) * 0.08, Math.abs(most) * 1e-12) || 1;
  const padding = least === most ? Math.max(margin, Math.abs(most) / 10) : margin;
  const [from, to] = [Math.max(least - padding, floor), most + padding];
  if (!Number.isFinite(to - from)) return null;
  const { step, ticks } = roundTicks(from, to, (bottom - top) / 32);
  const labels = ticks.map((tick) => format.number(tick, step));
  const left = 12 + CHARACTER_WIDTH * Math.max(3, ...labels.map((label) => label.length));
  const y = scale(from, to, bottom, top);
  const shapes = ticks.map((tick, index) => [
    svg("line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
    svg("text", { x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, labels[index]),
  ]);
  return { y, left, shapes };
}

/**
 * The window of a history, or the part of it since its first point, so that a young layer fills the chart.
 * Each of `steps` is a point with the pixels at which its traffic starts and ends.
 */
export function timeAxis(history, left, right, bottom) {
  const to = Date.parse(history.now);
  const first = history.points.length ? Date.parse(history.points[0].span[0]) : -Infinity;
  const from = Math.min(to - SHORTEST_SPAN_MS, Math.max(to - history.window * 1000, first));
  const unbounded = scale(from, to, left, right);
  const x = (time) => Math.max(left, Math.min(right, unbounded(time)));
  const step = TIME_STEPS.find((step) => unbounded(from + step) - left >= 72) ?? TIME_STEPS.at(-1);
  const zone = new Date(to).getTimezoneOffset() * 60_000;
  const ticks = multiples(step, from - zone, to - zone).map((tick) => tick + zone);
  const label = (tick) =>
    (tick - zone) % DAY_MS ? format.clock(tick).slice(0, step < 60_000 ? 8 : 5) : format.day(tick);
  const shapes = ticks.filter((tick) => x(tick) < right - 24).map((tick) => tickMark(x(tick), bottom, label(tick)));
  const steps = history.points.map((point, index) => {
    const [began, ended, resumed] = [...point.span, history.points[index + 1]?.span[0]].map(Date.parse);
    const [start, end] = [x(began), x(resumed - ended <= SEAM_MS ? resumed : ended)];
    return { ...point, start, end, middle: (start + end) / 2 };
  });
  return { x, steps, shapes };
}

export const tickMark = (x, bottom, label) => [
  svg("line", { class: "tick", x1: x, x2: x, y1: bottom, y2: bottom + 4 }),
  svg("text", { x, y: bottom + 18, "text-anchor": "middle" }, label),
];
