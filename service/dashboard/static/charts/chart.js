// A chart's frame: it follows its width, and reads out the place under the pointer or the arrow keys.

import { html, svg, update } from "../dom.js";
import { card, named } from "../parts.js";

const MOVES = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const TIP_GAP = 14;

const nearest = (positions, target) =>
  positions.reduce((best, at, index) => (Math.abs(at - target) < Math.abs(positions[best] - target) ? index : best), 0);

/**
 * `show` takes a function from the width to a sentence, if there is nothing to draw, or else to a drawing:
 * {height, shapes, xs, ys, inspect(column, row) -> {mark, title, facts, choose?}}, where the cursor stops at xs and ys.
 */
function chart(label) {
  const [picture, overlay] = [html("div"), svg("svg", { class: "overlay", "aria-hidden": true })];
  const tip = html("div", { class: "tip", role: "status", hidden: true });
  const attributes = { class: "chart", role: "group", tabindex: 0, "aria-label": `${label}. Arrow keys read values.` };
  const element = html("div", attributes, picture, overlay, tip);
  let [draw, drawing, cursor] = [null, null, null];

  function redraw() {
    const width = element.clientWidth;
    if (!draw || !width) return;
    const drawn = draw(width);
    drawing = typeof drawn === "string" ? null : drawn;
    update(
      picture,
      drawing
        ? svg("svg", { width, height: drawing.height, "aria-hidden": true }, drawing.shapes)
        : html("p", { class: "placeholder" }, drawn),
    );
    point(cursor);
  }

  const cell = ({ x, y }) => [nearest(drawing.xs, x), nearest(drawing.ys, y)];

  function point(place) {
    cursor = drawing?.xs.length ? place : null;
    tip.hidden = !cursor;
    if (!cursor) return update(overlay);
    const [column, row] = cell(cursor);
    const { mark, title, facts } = drawing.inspect(column, row);
    update(overlay, mark);
    const lines = Object.entries(facts)
      .filter(([, value]) => value)
      .map(([term, value]) => [html("dt", {}, term), html("dd", {}, value)]);
    update(tip, html("strong", {}, title), html("dl", {}, lines));
    const x = drawing.xs[column];
    const left = x > element.clientWidth / 2 ? x - TIP_GAP - tip.offsetWidth : x + TIP_GAP;
    tip.style.left = `${Math.max(0, Math.min(left, element.clientWidth - tip.offsetWidth))}px`;
  }

  function follow({ clientX, clientY }) {
    const { left, top } = element.getBoundingClientRect();
    point({ x: clientX - left, y: clientY - top });
  }

  const choose = () => cursor && drawing.inspect(...cell(cursor)).choose?.();

  function press(event) {
    if (event.key === "Enter") choose();
    if (event.key === "Escape") point(null);
    if (!(event.key in MOVES) || !drawing || event.altKey || event.metaKey) return;
    event.preventDefault();
    const { xs, ys } = drawing;
    if (!cursor) return point({ x: xs.at(-1), y: ys[0] });
    const [[column, row], [right, down]] = [cell(cursor), MOVES[event.key]];
    point({ x: xs[column + right] ?? xs[column], y: ys[row + down] ?? ys[row] });
  }

  element.addEventListener("pointermove", follow);
  element.addEventListener("pointerdown", follow);
  element.addEventListener("pointerleave", ({ pointerType }) => pointerType === "touch" || point(null));
  element.addEventListener("blur", () => point(null));
  element.addEventListener("click", choose);
  element.addEventListener("keydown", press);
  new ResizeObserver(() => requestAnimationFrame(redraw)).observe(element);
  return {
    element,
    show(newDraw) {
      draw = newDraw;
      redraw();
    },
  };
}

/** A chart in a card. `show` takes {title, remark, legend}, and what a chart's own `show` takes. */
export function plot(label) {
  const [heading, keys, frame] = [html("h2"), html("p", { class: "legend" }), chart(label)];
  return {
    element: card(heading, keys, frame.element),
    show({ title, remark = null, legend = null }, draw) {
      update(heading, named(title), remark && html("small", {}, remark));
      update(keys, legend);
      frame.show(draw);
    },
  };
}

export const legendKey = (kind, text) => html("span", { class: `key ${kind}` }, text);
