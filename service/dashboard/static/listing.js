// A card with a searchable table. It builds only its first rows, and keeps them in place while someone points at them.

import { html, inUse, update } from "./dom.js";
import * as format from "./format.js";
import { card, placeholder, table } from "./parts.js";
import { amend, currentRoute } from "./route.js";

/** Those that contain the text, in their order, but exact matches first. `namesOf` gives all that a row goes by. */
export function matching(rows, text, namesOf) {
  if (!text) return rows;
  const [exact, partial] = [[], []];
  for (const row of rows) {
    const names = namesOf(row).map((name) => name.toLowerCase());
    if (names.includes(text)) exact.push(row);
    else if (names.some((name) => name.includes(text))) partial.push(row);
  }
  return exact.concat(partial);
}

export const channelNames = (channel) => [format.channelName(channel), String(channel.index)];

/** `show` takes {columns, find(text) -> rows, rowClass?}. `keyOf` tells which row is which after a refresh. */
export function listing({ title, noun, pageSize, keyOf, controls = [] }) {
  const search = html("input", { type: "search", placeholder: `Find ${noun}`, "aria-label": `Find ${noun}` });
  const body = html("div", { class: "scrolls" });
  const tally = html("span");
  const more = html("button", { type: "button" }, "Show more");
  let [limit, content, shown] = [pageSize, null, []];

  /** The rows on screen stay where they are, with fresh numbers. One that has left the list keeps its last. */
  function inPlace(rows) {
    const places = new Map(shown.map((row, place) => [keyOf(row), place]));
    const [kept, others] = [[...shown], []];
    for (const row of rows) {
      if (places.has(keyOf(row))) kept[places.get(keyOf(row))] = row;
      else if (others.length < limit) others.push(row);
    }
    return kept.concat(others);
  }

  function draw(hold = false) {
    const rows = content.find(search.value.trim().toLowerCase());
    shown = (hold ? inPlace(rows) : rows).slice(0, limit);
    const held = shown.some((row, place) => row !== rows[place]);
    update(body, shown.length ? table(content.columns, shown, content.rowClass) : placeholder(`No ${noun} match.`));
    more.hidden = rows.length <= limit;
    const facts = [
      !more.hidden && `${format.count(limit)} of ${format.count(rows.length)}`,
      held && "The order is held while you are in the table.",
    ];
    update(tally, facts.filter(Boolean).join(" · "));
  }

  function drawFirst(rows) {
    limit = rows;
    draw();
  }

  search.addEventListener("input", () => {
    amend({ q: search.value });
    drawFirst(pageSize);
  });
  more.addEventListener("click", () => drawFirst(limit + pageSize));
  return {
    element: card(title, html("div", { class: "controls" }, controls, search), body, html("footer", {}, tally, more)),
    redraw: () => drawFirst(pageSize),
    show(newContent) {
      const { q, window, source, pin, model, status, from, to } = currentRoute();
      const scope = JSON.stringify([window, source, pin, model, status, from, to]);
      const hold = scope === content?.scope && search.value === (q ?? "") && inUse(body);
      if (search.value !== (q ?? "")) search.value = q ?? "";
      content = { ...newContent, scope };
      draw(hold);
    },
  };
}
