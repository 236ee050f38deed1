// Drift by channel and time. A wide layer has one row for each band of channels, which shows the band's worst.

import { CHARACTER_WIDTH, rectangle, timeAxis } from "./axes.js";
import { html, svg } from "./dom.js";
import * as format from "./format.js";

const [HEIGHT, TOP, BOTTOM] = [250, 4, 226];
const LABEL_HEIGHT = 15;
const NARROWEST = 2; // pixels, so that one second in a day can be seen
const LEVELS = [0, 0.5, 1, 2, 4, 8]; // where each colour starts, in multiples of the layer's threshold

export const heatLegend = (threshold) => [
  "0",
  html(
    "span",
    { class: "ramp" },
    LEVELS.map((_, level) => html("i", { class: `heat-${level}` })),
  ),
  `≥ ${format.number(LEVELS.at(-1) * threshold)} σ`,
  html("span", { class: "ramp" }, html("i", { class: "absent" })),
  "no values",
];

export function heatMap({ drift, ranking, channel, history }, width, select) {
  if (!history.points.some((point) => point.samples)) return "No inference traffic in this window.";
  const { bands } = history;
  const rowHeight = (BOTTOM - TOP) / bands.length;
  const top = (row) => TOP + row * rowHeight;
  const names = bands.map(([first, last]) => (first === last && drift.channels[first].name) || `${first}`);
  const labels = format.distinct(names, Math.floor(width / 3 / CHARACTER_WIDTH));
  const left = 16 + CHARACTER_WIDTH * Math.max(...labels.map((label) => label.length));
  const { steps, shapes } = timeAxis(history, left, width, BOTTOM);

  // One path a colour, not one element a cell: there can be 7,680.
  const cells = new Map();
  const gap = rowHeight > 8 ? 1 : 0;
  const outline = ({ start, end }, row) => {
    const right = Math.max(left + NARROWEST, end - (end - start > 8 ? gap : 0));
    return rectangle(Math.min(start, right - NARROWEST), top(row), right, top(row + 1) - gap);
  };
  for (const step of steps.filter((step) => step.samples)) {
    step.band_scores.forEach((score, row) => {
      const colour = colourOf(score, step, drift.threshold);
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
    ],
    xs: steps.map((step) => step.middle),
    ys,
    inspect(column, row) {
      const [step, [first, last]] = [steps[column], bands[row]];
      return {
        mark: svg("path", { d: outline(step, row) }),
        title: first === last ? format.channelName(drift.channels[first]) : `worst of channels ${first}–${last}`,
        facts: {
          Time: format.span(step.span),
          Drift: step.samples && step.band_scores[row] === null ? "no values" : format.score(step.band_scores[row]),
          Rows: format.count(step.samples),
        },
        choose: () => select(ranking.find((candidate) => holds(bands[row], candidate)).index),
      };
    },
  };
}

function colourOf(score, step, threshold) {
  if (score === null) return "absent";
  const level = LEVELS.findLastIndex((multiple) => score >= multiple * threshold);
  return `heat-${level} ${LEVELS[level] >= 1 && !step.drifted ? "chance" : ""}`; // few rows score high
}
