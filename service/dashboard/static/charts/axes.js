// Scales, ticks and their labels.

import { svg } from "../dom.js";
import * as format from "../format.js";

export const CHARACTER_WIDTH = 6.6;
const DAY_MS = 86_400_000;
const MONTH_MS = 30 * DAY_MS;
const TIME_STEPS = [
  ...[5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200].map((seconds) => seconds * 1000),
  ...[1, 2, 7, 14].map((days) => days * DAY_MS),
  ...[1, 2, 3, 6, 12, 24, 60, 120, 600].map((months) => months * MONTH_MS),
];
const TIME_TICK_WIDTH = 72;

export const scale = (from, to, start, end) => (value) => start + ((value - from) / (to - from)) * (end - start);

export const polyline = (points) => `M${points.map(([x, y]) => `${x.toFixed(1)},${y.toFixed(1)}`).join("L")}`;

export const rectangle = (left, top, right, bottom) =>
  `${polyline([[left, top]])}H${right.toFixed(1)}V${bottom.toFixed(1)}H${left.toFixed(1)}Z`;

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
export function valueAxis(values, top, bottom, right, floor = -Infinity, write = format.number) {
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const margin = Math.max((most - least) * 0.08, Math.abs(most) * 1e-12) || 1;
  const padding = least === most ? Math.max(margin, Math.abs(most) / 10) : margin;
  const [from, to] = [Math.max(least - padding, floor), most + padding];
  if (!Number.isFinite(to - from)) return null;
  const { step, ticks } = roundTicks(from, to, (bottom - top) / 32);
  const labels = ticks.map((tick) => write(tick, step));
  const left = 12 + CHARACTER_WIDTH * Math.max(6, ...labels.map((label) => label.length));
  const y = scale(from, to, bottom, top);
  const shapes = ticks.map((tick, index) => [
    svg("line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
    svg("text", { x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, labels[index]),
  ]);
  return { y, left, shapes };
}

/** A horizontal axis between two times, in milliseconds. `x` puts any time on it, or at its nearer end. */
export function timeAxis(from, to, left, right, bottom) {
  const unbounded = scale(from, to, left, right);
  const x = (time) => Math.max(left, Math.min(right, unbounded(new Date(time).getTime())));
  const step = TIME_STEPS.find((step) => unbounded(from + step) - left >= TIME_TICK_WIDTH) ?? TIME_STEPS.at(-1);
  const [first, last] = [from, to].map((time) => time - format.zoneOffset(time));
  const onTheClock = step < MONTH_MS ? multiples(step, first, last) : monthStarts(step / MONTH_MS, first, last);
  const shapes = onTheClock.map((reading) => {
    const time = reading + format.zoneOffset(reading);
    const timeOfDay = reading % DAY_MS && format.clock(time).slice(0, step < 60_000 ? 8 : 5);
    const label = timeOfDay || (step < MONTH_MS ? format.day(time) : format.month(time));
    return x(time) < right - 24 && tickMark(x(time), bottom, label);
  });
  return { x, shapes };
}

function monthStarts(every, from, to) {
  const monthOf = (time) => 12 * new Date(time).getUTCFullYear() + new Date(time).getUTCMonth();
  return multiples(every, monthOf(from) + 1, monthOf(to)).map((month) => Date.UTC(month / 12, month % 12));
}

export const tickMark = (x, bottom, label) => [
  svg("line", { class: "tick", x1: x, x2: x, y1: bottom, y2: bottom + 4 }),
  svg("text", { x, y: bottom + 18, "text-anchor": "middle" }, label),
];
