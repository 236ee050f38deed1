// One number a channel, as bars from its initial value. Channels that share a bar give it their range.

import { rectangle, roundTicks, scale, valueAxis } from "./axes.js";
import { svg } from "./dom.js";
import * as format from "./format.js";

const [HEIGHT, TOP, BOTTOM] = [150, 4, 126];
const PIXELS_A_BAR = 4;

export function profile(values, initial, { drift, channel }, width) {
  if (!values) return "This layer is not affine.";
  if (values.every((value) => value === initial)) return `${initial} in every channel, as at the start.`;
  const size = Math.ceil(values.length / (width / PIXELS_A_BAR));
  const bars = Array.from({ length: Math.ceil(values.length / size) }, (_, bar) => {
    const [first, members] = [bar * size, values.slice(bar * size, (bar + 1) * size)];
    return { first, last: first + members.length - 1, least: Math.min(...members), most: Math.max(...members) };
  });
  const axis = valueAxis([initial, ...bars.flatMap(({ least, most }) => [least, most])], TOP, BOTTOM, width);
  if (!axis) return "These values are too large to draw.";
  const x = scale(-0.5, values.length - 0.5, axis.left, width);
  const xs = bars.map(({ first, last }) => x((first + last) / 2));
  const half = Math.min(14, 0.36 * (x(size) - x(0)));
  const outlines = bars.map(({ least, most }, bar) =>
    rectangle(
      xs[bar] - half,
      axis.y(Math.max(most, initial)) - 0.5,
      xs[bar] + half,
      axis.y(Math.min(least, initial)) + 0.5,
    ),
  );
  const ticks = roundTicks(0, values.length - 0.5, Math.min(values.length - 0.5, width / 60)).ticks;
  return {
    height: HEIGHT,
    shapes: [
      axis.shapes,
      svg("path", { class: "bars", d: outlines.join("") }),
      svg("path", { class: "bars selected", d: outlines[Math.floor(channel.index / size)] }),
      ticks.map(
        (tick) => x(tick) < width - 16 && svg("text", { x: x(tick), y: BOTTOM + 18, "text-anchor": "middle" }, tick),
      ),
    ],
    xs,
    ys: [0],
    inspect(bar) {
      const { first, last, least, most } = bars[bar];
      const mark = svg("line", { x1: xs[bar], x2: xs[bar], y1: TOP, y2: BOTTOM });
      return first === last
        ? { mark, title: format.channelName(drift.channels[first]), facts: { Value: format.number(least) } }
        : {
            mark,
            title: `channels ${first}–${last}`,
            facts: { Greatest: format.number(most), Least: format.number(least) },
          };
    },
  };
}
