// A card with a searchable table. It builds only its first rows, and keeps their order while someone points at them.

import { html, inUse, update } from "./dom.js";
import * as format from "./format.js";
import { card, placeholder, slot, table } from "./parts.js";
import { amend, currentRoute, rowsShown } from "./route.js";

/** For rows that the page holds itself: those that contain the text, but exact matches first, as the server finds. */
export function matching(rows, search, namesOf) {
  const text = (search ?? "").trim().toLowerCase();
  const names = (row) => namesOf(row).map((name) => name.toLowerCase());
  const found = text ? rows.filter((row) => names(row).some((name) => name.includes(text))) : rows;
  return text ? found.sort((a, b) => names(b).includes(text) - names(a).includes(text)) : found;
}

/**
 * `show` takes {columns, rows, total?, rowClass?, empty?, remark?}. `keyOf` tells which row is which after a refresh.
 * `parameter` is where the address keeps the search; without one there is none. `limit` is how many rows to ask for.
 */
export function listing({ title, noun, pageSize, keyOf, controls = [], parameter = "q" }) {
  const search = html("input", { type: "search", placeholder: `Find ${noun}`, "aria-label": `Find ${noun}` });
  const [body, tally] = [slot("div", "scrolls"), slot("span")];
  const more = html("button", { type: "button" }, "Show more");
  const limit = () => rowsShown(noun, pageSize);
  let [scope, shown, firstNew] = [null, [], null];

  /** Only the order is held. A row that has gone is gone, and a new one takes the place that it is due. */
  function inHeldOrder(rows) {
    const places = new Map(shown.map((row, place) => [keyOf(row), place]));
    const known = rows.filter((row) => places.has(keyOf(row)));
    known.sort((a, b) => places.get(keyOf(a)) - places.get(keyOf(b)));
    return rows.map((row) => (places.has(keyOf(row)) ? known.shift() : row));
  }

  function show({ columns, rows, total = rows.length, rowClass, empty = `No ${noun} match.`, remark }) {
    const route = currentRoute();
    const [before, first] = [scope, rows.slice(0, limit())];
    scope = JSON.stringify({ ...route, channel: null });
    shown = scope === before && inUse(body) ? inHeldOrder(first) : first;
    if (search.value !== (route[parameter] ?? "")) search.value = route[parameter] ?? "";
    update(body, shown.length ? table(columns, shown, rowClass) : placeholder(empty));
    more.hidden = total <= shown.length;
    const facts = [
      !more.hidden && `${format.count(shown.length)} of ${format.count(total)}`,
      remark,
      shown.some((row, place) => row !== first[place]) && "The order is held while you are in the table.",
    ];
    update(
      tally,
      facts.filter(Boolean).map((fact, place) => [place > 0 && " · ", fact]),
    );
    const row = body.querySelectorAll("tbody tr")[firstNew];
    if (!row) return;
    [firstNew, row.tabIndex] = [null, -1]; // the button may have gone, and a row need not have a link
    (row.querySelector("a") ?? row).focus();
  }

  search.hidden = !parameter;
  search.addEventListener("input", () => amend({ [parameter]: search.value, more: null, after: null }, true));
  more.addEventListener("click", () => {
    firstNew = shown.length;
    amend({ more: [currentRoute().more, noun].filter(Boolean).join() }, true);
  });
  const [header, footer] = [html("div", { class: "controls" }, controls, search), html("footer", {}, tally, more)];
  return { element: card(title, header, body, footer), limit, show };
}
