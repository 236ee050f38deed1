// Drift by channel and time. A wide layer has one row for each band of channels, which shows the band's worst.

import { CHARACTER_WIDTH, rectangle, timeAxis } from "./axes.js";
import { html, svg } from "../dom.js";
import * as format from "../format.js";
import { incidentMarks, placed } from "./over-time.js";

const [HEIGHT, TOP, BOTTOM] = [250, 8, 226];
const LABEL_HEIGHT = 15;
const NARROWEST = 2; // pixels, so that one second in a day can be seen
const LEVELS = [0, 1, 2, 4, 8]; // where each colour starts, in multiples of the least change that counts
const WIDE_CHARACTER = /[\u1100-\u115f\u2e80-\ua4cf\uac00-\ud7a3\uf900-\ufaff\uff00-\uff60]|\p{Emoji_Presentation}/u;

const swatches = (...kinds) =>
  html(
    "span",
    { class: "ramp" },
    kinds.map((kind) => html("i", { class: kind })),
  );

export const heatLegend = () => [
  ["no drift", swatches(...LEVELS.map((_, level) => `heat-${level}`)), `${LEVELS.at(-1)}× the limit`],
  [swatches("absent"), "no values"],
];

export function heatMap(view, width, select) {
  const { drift, channel, history } = view;
  if (!history.points.some((point) => point.samples)) return "No inference traffic in this window.";
  const { bands } = history;
  const rowHeight = (BOTTOM - TOP) / bands.length;
  const top = (row) => TOP + row * rowHeight;
  const names = bands.map(([first, last]) => (first === last && drift.channels[first].name) || `${first}`);
  const characterWidth = CHARACTER_WIDTH * (names.some((name) => WIDE_CHARACTER.test(name)) ? 2 : 1);
  const labels = format.distinct(names, Math.floor(width / 3 / characterWidth));
  const left = 20 + characterWidth * Math.max(...labels.map((label) => [...label].length));
  const { x, shapes } = timeAxis(...view.during, left, width, BOTTOM);
  const served = view.steps.filter(({ point }) => point?.samples);
  const steps = placed(served, x).map((step) => ({ ...step, ...step.point }));

  // One path a colour, not one element a cell: there can be 7,680.
  const cells = new Map();
  const gap = rowHeight > 8 ? 1 : 0;
  const outline = ({ left: start, right: end }, row) => {
    const right = Math.max(left + NARROWEST, end - (end - start > 8 ? gap : 0));
    return rectangle(Math.min(start, right - NARROWEST), top(row), right, top(row + 1) - gap);
  };
  for (const step of steps) {
    step.band_scores.forEach((score, row) => {
      const colour = colourOf(score, step.band_strengths[row]);
      cells.set(colour, (cells.get(colour) ?? "") + outline(step, row));
    });
  }

  const holds = ([first, last], { index }) => first <= index && index <= last;
  const selected = bands.findIndex((band) => holds(band, channel));
  const every = Math.ceil(LABEL_HEIGHT / rowHeight);
  const ys = bands.map((_, row) => top(row + 0.5));
  return {
    height: HEIGHT,
    shapes: [
      svg(
        "g",
        { class: "cells" },
        [...cells].map(([colour, d]) => svg("path", { class: colour, d })),
      ),
      svg("path", { class: "pointer", d: `M${left - 7},${ys[selected] - 4}l5,4l-5,4Z` }),
      labels.map((label, row) => {
        const attributes = {
          class: row === selected && "selected",
          x: left - 11,
          y: ys[row] + 4,
          "text-anchor": "end",
        };
        return row % every === 0 && svg("text", attributes, label);
      }),
      shapes,
      incidentMarks(view.incidents, x),
    ],
    xs: steps.map((step) => step.middle),
    ys,
    inspect(column, row) {
      const [step, [first, last]] = [steps[column], bands[row]];
      const worst = format.channelName(drift.channels[step.band_channels[row]]);
      return {
        mark: svg("path", { d: outline(step, row) }),
        title: first === last ? worst : `${worst}, the worst of ${first}–${last}`,
        facts: {
          Time: format.span(step.span),
          Drift: step.band_strengths[row] ? `${format.ratio(step.band_strengths[row])} the limit` : "within the limit",
          "Mean and spread": step.band_scores[row] === null ? "no values" : format.score(step.band_scores[row]),
          Rows: format.count(step.samples),
        },
        choose: () => select(step.band_channels[row]),
      };
    },
  };
}

const colourOf = (score, strength) =>
  score === null ? "absent" : `heat-${LEVELS.findLastIndex((multiple) => strength >= multiple)}`;
