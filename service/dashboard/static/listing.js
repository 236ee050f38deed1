// A card with a searchable table. It builds only its first rows, and keeps their order while someone points at them.

import { html, inUse, update } from "./dom.js";
import * as format from "./format.js";
import { card, placeholder, slot, table } from "./parts.js";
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

/**
 * `show` takes {columns, find(text) -> rows, rowClass?, empty?(text), remark?}. `keyOf` tells which row is which after
 * a refresh. `parameter` is where the address keeps the search; without one there is none.
 */
export function listing({ title, noun, pageSize, keyOf, controls = [], parameter = "q" }) {
  const search = html("input", { type: "search", placeholder: `Find ${noun}`, "aria-label": `Find ${noun}` });
  const [body, tally] = [slot("div", "scrolls"), slot("span")];
  const more = html("button", { type: "button" }, "Show more");
  let [limit, content, shown] = [pageSize, null, []];

  /** Only the order is held. A row that has gone is gone, and a new one takes the place that it is due. */
  function inHeldOrder(rows) {
    const places = new Map(shown.map((row, place) => [keyOf(row), place]));
    const known = rows.filter((row) => places.has(keyOf(row)));
    known.sort((a, b) => places.get(keyOf(a)) - places.get(keyOf(b)));
    return rows.map((row) => (places.has(keyOf(row)) ? known.shift() : row));
  }

  function draw(hold = false) {
    const text = search.value.trim().toLowerCase();
    const rows = content.find(text);
    shown = hold ? inHeldOrder(rows.slice(0, limit)) : rows.slice(0, limit);
    const empty = () => placeholder(content.empty?.(text) ?? `No ${noun} match.`);
    update(body, shown.length ? table(content.columns, shown, content.rowClass) : empty());
    more.hidden = rows.length <= limit;
    const facts = [
      !more.hidden && `${format.count(limit)} of ${format.count(rows.length)}`,
      content.remark,
      shown.some((row, place) => row !== rows[place]) && "The order is held while you are in the table.",
    ];
    update(
      tally,
      facts.filter(Boolean).map((fact, place) => [place > 0 && " · ", fact]),
    );
  }

  function drawFirst(rows) {
    limit = rows;
    draw();
  }

  search.hidden = !parameter;
  search.addEventListener("input", () => {
    amend({ [parameter]: search.value });
    drawFirst(pageSize);
  });
  more.addEventListener("click", () => {
    const firstNew = shown.length;
    drawFirst(limit + pageSize);
    const row = body.querySelectorAll("tbody tr")[firstNew];
    row.tabIndex = -1; // the button may have gone, and a row need not have a link
    (row.querySelector("a") ?? row).focus();
  });
  return {
    element: card(title, html("div", { class: "controls" }, controls, search), body, html("footer", {}, tally, more)),
    redraw: () => drawFirst(pageSize),
    show(newContent) {
      const route = currentRoute();
      const scope = JSON.stringify({ ...route, channel: null, status: null, [parameter]: null });
      const hold = scope === content?.scope && inUse(body);
      if (search.value !== (route[parameter] ?? "")) search.value = route[parameter] ?? "";
      content = { ...newContent, scope };
      draw(hold);
    },
  };
}
