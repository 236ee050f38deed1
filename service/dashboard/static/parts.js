// The pieces that the pages are made of.

import { html, svg, update } from "./dom.js";
import * as format from "./format.js";
import { link } from "./route.js";

const MOST_NAMED = 5;
const USUAL_THRESHOLD = 0.25; // in σ, so that a change of any kind gets the bar of an equally serious shift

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
export const callout = (tone, ...text) => html("p", { class: `callout ${tone}` }, text);
export const slot = (tag = "div", classes = null) => html(tag, { class: classes });
export const stack = (...children) => html("div", { class: "stack" }, children);
export const note = (...text) => html("p", { class: "note" }, text);

/** Users' text, whose direction must not spill over into ours. */
export const named = (name) => html("bdi", {}, name);

/** A long name breaks after its dots by choice. A number does not. */
const breakable = (name) => name.split(/(?<=\.)(?=\D)/).map((part, index) => [index > 0 && html("wbr"), part]);

export const anchor = (href, text, current = false) =>
  html("a", { href, "data-key": href, "aria-current": current }, named(breakable(text)));

/** "a, b and 7 more" */
export function some(items, show) {
  const shown = items.slice(0, MOST_NAMED).map((item, index) => [index ? ", " : "", show(item)]);
  return [shown, items.length > MOST_NAMED && ` and ${format.count(items.length - MOST_NAMED)} more`];
}

/** `trail` has a [link, text] for each page between the overview and this one. */
export const heading = (trail, title, badge, facts) => [
  html(
    "nav",
    { "aria-label": "Breadcrumb" },
    [[link({}), "Overview"], ...trail].map(([href, text]) => [html("a", { class: "quiet", href }, named(text)), " / "]),
  ),
  html("h1", {}, title),
  badge,
  paragraph(facts.filter(Boolean).join(" · ")),
];

/** A statement, beside what can be done about it. */
export const finding = (title, story, advice = null) =>
  html(
    "section",
    { class: "card finding", "aria-label": "Finding" },
    html("div", {}, html("h2", {}, title), story),
    advice && html("div", {}, advice),
  );

export const tile = (label, value, remark) =>
  html(
    "div",
    { class: "tile" },
    html("dt", {}, label),
    html("dd", { class: "value" }, value),
    html("dd", { class: "note" }, remark),
  );

export const when = (time) =>
  html("time", { datetime: time, title: format.moment(time) }, `${format.elapsed(time)} ago`);

/** A bar that is half full at 1 σ and never overflows. Where σ would belittle a change, it says how serious that is. */
export function gauge({ score, drifted = false, strength = 0, reasons = [] }) {
  const isShift = !reasons.length || reasons.some((reason) => !["shape", "missing"].includes(reason));
  const isInSigmas = !strength || (isShift && score >= USUAL_THRESHOLD);
  if (score === null && !strength) return format.NOTHING;
  const size = Math.max(score ?? 0, strength * USUAL_THRESHOLD);
  const length = `${Math.max(3, 100 - 100 / (1 + size)).toFixed(1)}%`;
  const bar = (kind, width) => svg("rect", { class: kind, width, height: 6, rx: 3 });
  const bars = svg("svg", { "aria-hidden": true }, bar("track", "100%"), bar(drifted ? "drifted" : "steady", length));
  const text = isInSigmas ? format.score(score) : `${format.ratio(strength)} the limit`;
  return html("span", { class: "score" }, bars, text);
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
