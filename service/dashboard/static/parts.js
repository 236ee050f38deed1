// The pieces that the pages are made of.

import { html, svg, update } from "./dom.js";
import * as format from "./format.js";
import { link } from "./route.js";
import { STATUSES, badge } from "./status.js";

const MOST_NAMED = 5;

export const card = (title, aside, ...body) =>
  html(
    "section",
    { class: "card" },
    html("header", {}, title instanceof Node ? title : html("h2", {}, title), aside),
    body,
  );

export const pair = (...cards) => html("div", { class: "pair" }, cards);
export const notice = (title, ...body) => html("section", { class: "card notice" }, html("h1", {}, title), body);
export const placeholder = (...text) => html("p", { class: "placeholder" }, text);
export const paragraph = (...text) => html("p", {}, text);
export const note = (...text) => html("p", { class: "note" }, text);

/** Users' text, whose direction must not spill over into ours. */
export const named = (name) => html("bdi", {}, name);

/** A long name breaks after its dots by choice. */
const breakable = (name) => name.split(/(?<=\.)/).map((part, index) => [index > 0 && html("wbr"), part]);

export const anchor = (href, text, current = false) =>
  html("a", { href, "data-key": href, "aria-current": current }, named(breakable(text)));

/** "a, b and 7 more" */
export function some(items, show) {
  const shown = items.slice(0, MOST_NAMED).map((item, index) => [index ? ", " : "", show(item)]);
  return [shown, items.length > MOST_NAMED && ` and ${format.count(items.length - MOST_NAMED)} more`];
}

/** `trail` has a [link, text] for each page between the overview and this one. */
export const heading = (trail, title, status, facts) => [
  html(
    "nav",
    { "aria-label": "Breadcrumb" },
    [[link({}), "Overview"], ...trail].map(([href, text]) => [html("a", { class: "quiet", href }, text), " / "]),
  ),
  html("h1", {}, title),
  status && badge(status),
  paragraph(facts.filter(Boolean).join(" · ")),
];

/** What is wrong, beside what to do about it. */
export const finding = ({ status, title, story, advice = null, adviceTitle = "What to do" }) =>
  html(
    "section",
    { class: `card finding ${STATUSES.get(status).tone}`, "aria-label": "Finding" },
    html("div", {}, html("h2", {}, title), story),
    advice && html("div", {}, html("h3", {}, adviceTitle), advice),
  );

export const tile = (label, value, remark, alarming = false) =>
  html(
    "div",
    { class: alarming ? "tile alarming" : "tile" },
    html("dt", {}, label),
    html("dd", { class: "value" }, value),
    html("dd", { class: "note" }, remark),
  );

export const when = (time) =>
  time ? html("time", { datetime: time, title: format.moment(time) }, format.ago(time)) : format.NOTHING;

export const since = (verdict) => [when(verdict?.since), verdict?.maybe_earlier && " or earlier"];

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

/** A menu whose first entry, `any`, stands for null. `show` takes [value, text] pairs, and the value to select. */
export function chooser(label, any, choose) {
  const select = html("select", { "aria-label": label });
  const element = html("label", {}, label, select);
  select.addEventListener("change", () => choose(select.value || null));
  return {
    element,
    show(choices, chosen) {
      const unlisted = chosen && !choices.some(([value]) => value === chosen) ? [[chosen, chosen]] : [];
      const options = [["", any], ...choices, ...unlisted];
      update(
        select,
        options.map(([value, text]) => html("option", { value }, text)),
      );
      if (select.value !== (chosen ?? "")) select.value = chosen ?? "";
      element.hidden = options.length === 1;
    },
  };
}
