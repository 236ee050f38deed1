// The pieces that both pages are made of.

import { html, svg, update } from "./dom.js";
import * as format from "./format.js";

export const card = (title, aside, ...body) =>
  html(
    "section",
    { class: "card" },
    html("header", {}, title instanceof Node ? title : html("h2", {}, title), aside),
    body,
  );

export const notice = (title, ...body) => html("section", { class: "card notice" }, html("h1", {}, title), body);

export const tile = (label, value, note, kind = "") =>
  html(
    "div",
    { class: `tile ${kind}` },
    html("dt", {}, label),
    html("dd", { class: "value", title: value }, value),
    html("dd", { class: "note", title: note }, note),
  );

function status(drift) {
  if (!drift?.samples) return ["idle", "No traffic"];
  if (drift.drifted) return ["drifted", "Drifted"];
  return drift.score > drift.threshold ? ["idle", "Unconfirmed"] : ["steady", "Steady"];
}

export function badge(drift) {
  const [kind, text] = status(drift);
  return html("span", { class: `badge ${kind}` }, text);
}

export const when = (time) =>
  time ? html("time", { datetime: time, title: new Date(time).toLocaleString() }, format.ago(time)) : format.NOTHING;

/** A score with a bar that is half full at 1 σ and never overflows. */
export function scoreBar(score, drifted) {
  if (score === null) return format.NOTHING;
  const length = `${Math.max(3, 100 - 100 / (1 + score)).toFixed(1)}%`;
  const bar = (kind, width) => svg("rect", { class: kind, width, height: 6, rx: 3 });
  const bars = svg("svg", { "aria-hidden": true }, bar("track", "100%"), bar(drifted ? "drifted" : "steady", length));
  return html("span", { class: "score" }, bars, format.score(score));
}

/** Each column is [heading, a function of the row, classes]. */
export function table(columns, rows, rowClass = () => null) {
  const headings = columns.map(([heading, , classes]) => html("th", { scope: "col", class: classes }, heading));
  const cells = (row) => columns.map(([, cell, classes]) => html("td", { class: classes }, cell(row)));
  const body = rows.map((row) => html("tr", { class: rowClass(row) }, cells(row)));
  return html("table", {}, html("thead", {}, html("tr", {}, headings)), html("tbody", {}, body));
}

/** A card with a searchable table that builds only its first rows, however many there are. */
export function listing({ title, noun, pageSize, nameOf }) {
  const search = html("input", { type: "search", placeholder: `Find ${noun}`, "aria-label": `Find ${noun}` });
  const body = html("div", { class: "scrolls" });
  const tally = html("span");
  const more = html("button", { type: "button" }, "Show more");
  const footer = html("footer", {}, tally, more);
  let limit = pageSize;
  let content = null;

  function draw() {
    const wanted = search.value.trim().toLowerCase();
    const rows = content.rows.filter((row) => nameOf(row).toLowerCase().includes(wanted));
    const nothing = html("p", { class: "placeholder" }, `No ${noun} match.`);
    update(body, rows.length ? table(content.columns, rows.slice(0, limit), content.rowClass) : nothing);
    update(tally, `${format.count(limit)} of ${format.count(rows.length)} ${noun}`);
    footer.hidden = rows.length <= limit;
  }

  function drawFirst(rows) {
    limit = rows;
    draw();
  }

  search.addEventListener("input", () => drawFirst(pageSize));
  more.addEventListener("click", () => drawFirst(limit + pageSize));
  return {
    element: card(title, search, body, footer),
    show(columns, rows, rowClass) {
      content = { columns, rows, rowClass };
      draw();
    },
  };
}
