// A layer's retained versions and snapshots. One can be opened, and any two compared.

import { reader } from "./api.js";
import { rollBack } from "./commands.js";
import { changedSettings, differences, mostChanged, runningOf } from "./difference.js";
import { html, inUse, update } from "./dom.js";
import * as format from "./format.js";
import { ORIGIN_COLUMNS, tagTable } from "./layer-tables.js";
import { channelNames, listing, matching } from "./listing.js";
import { pinName } from "./names.js";
import { anchor, card, finding, heading, named, pair, paragraph, placeholder, scoreBar, table } from "./parts.js";
import { amend, link, linkHere } from "./route.js";

const PAGE_SIZE = 15;
const GONE = [404, 410, 422];

export function versionsPage(name) {
  const [top, verdict, paging] = [html("div", { class: "heading" }), html("div"), html("span", { class: "controls" })];
  const [versions, snapshots] = [html("div", { class: "scrolls" }), html("div", { class: "scrolls" })];
  const channels = listing({ title: "Channels", noun: "channels", pageSize: 10, keyOf: (channel) => channel.index });
  const form = rangeForm();
  const content = html(
    "div",
    { class: "stack" },
    [top, form.element, verdict, channels.element],
    pair(card("Versions", paging, versions), card("Snapshots", null, snapshots)),
  );
  let opened = new Map(); // versions never change, so the two on screen are read once
  let listed = null;

  return async function refresh(route, signal) {
    const read = reader("layers", name, signal);
    const [latest, page, tags] = await Promise.all([
      read("/versions", { limit: 1 }),
      read("/versions", { limit: PAGE_SIZE, before: route.before }),
      read("/snapshots"),
    ]);
    const current = latest.versions[0].version;
    const range = { from: route.from, to: route.to ?? String(current) };
    const identity = (pin) => `${pin} ${tags.snapshots.find(({ tag }) => tag === pin)?.version}`;
    const side = (pin) => pin && (opened.get(identity(pin)) ?? open(read, pin));
    const [from, to] = await Promise.all([side(range.from), side(range.to)]);
    signal.throwIfAborted();
    opened = new Map([from, to].filter((each) => each?.layer).map((each) => [identity(each.pin), each]));
    if (!route.to) amend(range); // or a busy layer's page would show another version every second

    const kept = `versions ${page.oldest_version} to ${current} are retained`;
    update(top, heading([[link({ page: "layers", name }), name]], "Versions", null, [kept]));
    form.show(range, tags.snapshots);
    const problem = [from, to].find((each) => each?.problem);
    const rows = problem ? [] : differences((from ?? to).layer, to.layer).sort(mostChanged);
    const restorable = (each) => each && (each.layer.version >= page.oldest_version || !isNumber(each.pin));
    const back = problem ? null : [from, to].filter((each) => restorable(each) && each.layer.version !== current)[0];
    update(
      verdict,
      finding(
        problem
          ? missing(problem)
          : {
              ...(from ? compared(from, to, rows) : described(to)),
              adviceTitle: "To go back",
              advice: undo(name, back),
            },
      ),
    );
    channels.element.hidden = Boolean(problem);
    if (!problem)
      channels.show({ columns: channelColumns(from, to), find: (text) => matching(rows, text, channelNames) });
    if (!listed || listed.before !== route.before || !inUse(versions)) listed = { ...page, before: route.before };
    update(versions, versionTable(listed.versions, range));
    update(paging, pageLinks(listed));
    update(snapshots, snapshotTable(tags.snapshots, range));
    return content;
  };
}

const isNumber = (pin) => /^\d+$/.test(pin);

async function open(read, pin) {
  try {
    if (!isNumber(pin)) {
      const layer = await read(`/snapshots/${encodeURIComponent(pin)}`);
      return { pin, layer, origin: layer };
    }
    const layer = await read("", { version: pin });
    const { versions } = await read("/versions", { before: layer.version + 1, limit: 1 });
    return { pin, layer, origin: versions[0] ?? {} };
  } catch (error) {
    if (GONE.includes(error.status) && error.code !== "layer_not_found") return { pin, problem: error.message };
    throw error;
  }
}

function rangeForm() {
  const tags = html("datalist", { id: "tags" });
  const field = () =>
    html("input", { list: "tags", placeholder: "version or tag", size: 14, pattern: "\\s*[A-Za-z0-9][\\w.\\-]*\\s*" });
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
      if (shown?.from !== range.from || shown.to !== range.to) [from.value, to.value] = [range.from ?? "", range.to];
      shown = range;
    },
  };
}

const missing = ({ pin, problem }) => ({
  status: "idle",
  title: `Cannot open ${pinName(pin)}`,
  story: paragraph(`The server says: ${problem}.`),
});

const nameOf = ({ pin, layer }) =>
  isNumber(pin) ? `Version ${layer.version}` : `Snapshot ${pin} (version ${layer.version})`;

const provenance = (side) =>
  paragraph(
    `${nameOf(side)}: `,
    named(format.origin(side.origin)),
    `, at ${format.moment(side.layer.updated_at)}, after ${format.counted(side.layer.num_batches_tracked, "batch", "batches")}.`,
  );

const described = (side) => ({ status: "idle", title: nameOf(side), story: provenance(side) });

function compared(from, to, rows) {
  const [moved, learnt] = [rows.filter((row) => row.score > 0), rows.filter((row) => row.learnt)];
  const settings = changedSettings(from.layer, to.layer);
  const title = moved.length
    ? [named(format.channelName(moved[0])), ` differs most, by ${format.score(moved[0].score)}`]
    : "The statistics are the same";
  const facts = [
    moved.length > 0 &&
      `The statistics differ in ${format.count(moved.length)} of ${format.counted(rows.length, "channel")}. `,
    learnt.length > 0 && `γ or β differ in ${format.counted(learnt.length, "channel")}. `,
    settings.length > 0 && `Settings: ${settings.join(", ")}.`,
  ];
  return { status: "idle", title, story: [provenance(from), provenance(to), paragraph(facts)] };
}

const undo = (name, side) =>
  side && [paragraph(`This makes ${pinName(side.pin)} the layer’s next version:`), rollBack(name, side.pin)];

function channelColumns(from, to) {
  const both = (value) => (row) => {
    const [then, now] = [from ?? to, to].map(({ layer }) => value(layer, row.index));
    return then === now ? now : `${then} → ${now}`;
  };
  const parameter = (field) => both((layer, index) => format.number(layer[field]?.[index] ?? null));
  const running = (side, classes) => [
    `Mean ± σ in ${pinName(side.pin)}`,
    (row) => runningOf(side.layer, row.index),
    classes,
  ];
  return [
    ["Channel", (row) => named(format.channelName(row)), "name"],
    ...(from
      ? [
          ["Change", (row) => scoreBar(row.score, row.score > to.layer.config.drift_threshold)],
          running(from, "number roomy"),
        ]
      : []),
    running(to, "number"),
    ["γ", parameter("weight"), "number wide"],
    ["β", parameter("bias"), "number wide"],
    ["Values seen", both((layer, index) => format.count(layer.count[index])), "number wide"],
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
