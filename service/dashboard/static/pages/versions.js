// Two versions of a layer, or two snapshots of a model. The server compares them, and says which commands are safe.

import { reader } from "../api.js";
import { html, inUse, update } from "../dom.js";
import * as format from "../format.js";
import { ORIGIN_COLUMNS, tagTable } from "./layer-tables.js";
import { listing } from "../listing.js";
import { pinName } from "../names.js";
import { anchor, card, finding, heading, named, pair, paragraph, placeholder, slot, stack, table } from "../parts.js";
import { amend, link, linkHere } from "../route.js";
import { advice, notes } from "../status.js";

const PAGE_SIZE = 15;
const GONE = ["version_not_found", "version_gone", "snapshot_not_found", "invalid_name", "invalid_value"];

/** `load` gives the server's comparison, or its `problem` with one of the two ends. */
function comparisonSection(kind, name, title, noun, pageSize) {
  const [top, verdict, form] = [slot("div", "heading"), stack(), rangeForm(kind === "models")];
  const rows = listing({ title, noun, pageSize, keyOf: (row) => row.name });
  const origin = ({ text, at }) => paragraph(named(text), `, at ${format.moment(at)}.`);
  return {
    element: stack(top, form.element, verdict, rows.element),
    load: ({ from, to, q, window }, signal) =>
      reader(
        `dashboard/${kind}`,
        name,
        signal,
      )("/comparison", { from, to, q, window, limit: rows.limit() }).catch((error) =>
        GONE.includes(error.code) ? { problem: error.message } : Promise.reject(error),
      ),
    show(view, range, tags, pageTitle, fact, columns) {
      update(top, heading([[link({ page: kind, name }), name]], pageTitle, null, [fact]));
      form.show(range, tags);
      rows.element.hidden = Boolean(view.problem);
      if (view.problem)
        return update(verdict, finding("Cannot compare", paragraph(`The server says: ${view.problem}.`)));
      const story = [view.sides.map(origin), paragraph(view.facts.join(" "))];
      update(verdict, notes(view.notes), finding(named(view.title), story, advice(view.advice)));
      rows.show({ ...view, columns });
    },
  };
}

export function versionsPage(name) {
  const comparison = comparisonSection("layers", name, "Channels", "channels", 10);
  const [versions, snapshots, paging] = [slot("div", "scrolls"), slot("div", "scrolls"), slot("span", "controls")];
  const content = stack(
    comparison.element,
    pair(card("Versions", paging, versions), card("Snapshots", null, snapshots)),
  );
  let listed = null;

  return async function refresh(route, signal) {
    const read = reader("layers", name, signal);
    const [view, page, tags] = await Promise.all([
      comparison.load(route, signal),
      read("/versions", { limit: PAGE_SIZE, before: route.before }),
      read("/snapshots"),
    ]);
    signal.throwIfAborted();
    const range = { from: route.from, to: route.to ?? view.sides?.at(-1).pin ?? null };
    if (!route.to) amend(range); // or a busy layer's page would show another version every second
    const kept = `versions from ${page.oldest_version} on are retained`;
    comparison.show(view, range, tags.snapshots, "Versions", kept, channelColumns(range));
    if (!listed || listed.before !== route.before || !inUse(versions)) listed = { ...page, before: route.before };
    update(versions, versionTable(listed.versions, range));
    update(paging, pageLinks(listed));
    update(snapshots, snapshotTable(tags.snapshots, range));
    return content;
  };
}

export function snapshotsPage(name) {
  const comparison = comparisonSection("models", name, "Layers", "layers", 25);
  return async function refresh(route, signal) {
    const read = reader("models", name, signal);
    const [{ snapshots }, view] = await Promise.all([read("/snapshots"), comparison.load(route, signal)]);
    signal.throwIfAborted();
    const tags = snapshots.map(({ tag }) => tag).join(", ") || "no snapshots";
    comparison.show(view, route, snapshots, "Snapshots", tags, layerColumns(route));
    return comparison.element;
  };
}

function rangeForm(takesOnlyTags) {
  const tags = html("datalist", { id: "tags" });
  const placeholder = takesOnlyTags ? "current, or a tag" : "version or tag";
  const field = () => html("input", { list: "tags", placeholder, size: 14, pattern: "\\s*[A-Za-z0-9][\\w.\\-]*\\s*" });
  const [from, to] = [field(), field()];
  const fields = [html("label", {}, "From", from), html("label", {}, "To", to), html("button", {}, "Compare"), tags];
  const element = html("form", { class: "controls" }, fields);
  element.addEventListener("submit", (event) => {
    event.preventDefault();
    location.assign(linkHere({ from: from.value.trim(), to: to.value.trim() }));
  });
  let shown = null;
  return {
    element,
    show(range, snapshots) {
      update(
        tags,
        snapshots.map(({ tag }) => html("option", { value: tag })),
      );
      const isOther = shown?.from !== range.from || shown.to !== range.to;
      if (isOther) [from.value, to.value] = [range.from ?? "", range.to ?? ""];
      shown = range;
    },
  };
}

const channelColumns = ({ from, to }) =>
  [
    ["Channel", ({ name }) => named(name), "name"],
    from && ["Change", ({ change }) => change, "name"],
    from && [`Mean ± σ in ${pinName(from)}`, (row) => format.moments(row.from), "number roomy"],
    [`Mean ± σ in ${pinName(to ?? "")}`, (row) => format.moments(row.to), "number"],
    ["γ", ({ weight }) => format.number(weight), from ? "number wide" : "number"],
    ["β", ({ bias }) => format.number(bias), from ? "number wide" : "number"],
    ["Values seen", ({ count }) => format.count(count), "number wide"],
  ].filter(Boolean);

function layerColumns(route) {
  const pin = (row, end) => (row[end] === null ? null : (route[end] ?? row[end]));
  const range = (row) => ({ from: row.to === null ? null : pin(row, "from"), to: pin(row, "to") ?? pin(row, "from") });
  return [
    ["Layer", (row) => anchor(link({ page: "layers/versions", name: row.name, ...range(row) }), row.name), "name"],
    ["Versions", ({ from, to }) => `${from ?? "absent"} → ${to ?? "absent"}`],
    ["Largest change", ({ change, settings }) => [named(change), html("small", {}, settings)], "name"],
  ];
}

/** A row opens as the later side, and its last link makes it the earlier one. */
function choices(heading, pinOf, range) {
  const isAt = (end, row) => range[end] === pinOf(row);
  const compare = (row) => !isAt("to", row) && anchor(linkHere({ from: pinOf(row) }), "Compare", isAt("from", row));
  return {
    first: [
      heading,
      (row) => anchor(linkHere({ to: pinOf(row) }), pinOf(row), isAt("to", row)),
      heading === "Tag" ? "name" : null,
    ],
    last: ["", compare, "number"],
    rowClass: (row) => (isAt("from", row) || isAt("to", row) ? "selected" : null),
  };
}

function versionTable(versions, range) {
  if (!versions.length) return placeholder("No versions that old are retained.");
  const { first, last, rowClass } = choices("Version", ({ version }) => String(version), range);
  return table([first, ...ORIGIN_COLUMNS, last], versions, rowClass);
}

function snapshotTable(snapshots, range) {
  const { first, last, rowClass } = choices("Tag", ({ tag }) => tag, range);
  return tagTable(snapshots, first, [last], rowClass);
}

const pageLinks = ({ versions, oldest_version, before }) => [
  before !== null && anchor(linkHere({ before: null }), "Newest"),
  versions.at(-1)?.version > oldest_version && anchor(linkHere({ before: versions.at(-1).version }), "Older"),
];
