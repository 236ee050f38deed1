// A layer's retained versions and snapshots. One can be opened, and any two compared.

import { reader, unlessBlind } from "../api.js";
import { bnserve } from "../commands.js";
import { changeOf, changedSettings, differences, runningOf } from "../difference.js";
import { html, inUse, update } from "../dom.js";
import * as format from "../format.js";
import { ORIGIN_COLUMNS, tagTable } from "./layer-tables.js";
import { channelNames, listing, matching } from "../listing.js";
import { pinName } from "../names.js";
import { anchor, card, finding, heading, named, pair, paragraph, placeholder, slot, stack, table } from "../parts.js";
import { amend, link, linkHere } from "../route.js";
import { misfitWarning } from "../status.js";

const PAGE_SIZE = 15;
const GONE = [404, 410, 422];

export function versionsPage(name) {
  const [top, verdict, paging] = [slot("div", "heading"), slot("div", "stack"), slot("span", "controls")];
  const [versions, snapshots] = [slot("div", "scrolls"), slot("div", "scrolls")];
  const channels = listing({ title: "Channels", noun: "channels", pageSize: 10, keyOf: (channel) => channel.index });
  const form = rangeForm();
  const content = stack(
    [top, form.element, verdict, channels.element],
    pair(card("Versions", paging, versions), card("Snapshots", null, snapshots)),
  );
  let opened = new Map(); // versions never change, so the two on screen are read once
  let listed = null;

  return async function refresh(route, signal) {
    const read = reader("layers", name, signal);
    const [latest, page, tags, drift] = await Promise.all([
      read("/versions", { limit: 1 }),
      read("/versions", { limit: PAGE_SIZE, before: route.before }),
      read("/snapshots"),
      read("/drift", { window: route.window }).catch(unlessBlind),
    ]);
    const current = latest.versions[0].version;
    // A version that has expired lives on under a tag that holds it.
    const holder = (pin) =>
      tags.snapshots.find(({ version }) => String(version) === pin && version < page.oldest_version);
    const [first, second] = [route.from, route.to ?? String(current)].map((pin) => holder(pin)?.tag ?? pin);
    const range = { from: first, to: second };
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
    const rows = problem ? [] : differences((from ?? to).layer, to.layer);
    const offers = () => [
      promotion(name, from, to, drift?.latest_misfit && current),
      wayBack(name, [from, to], current),
    ];
    update(
      verdict,
      drift?.latest_misfit && misfitWarning(name, drift.latest_misfit),
      problem
        ? finding(`Cannot open ${pinName(problem.pin)}`, paragraph(`The server says: ${problem.problem}.`))
        : finding(...(from ? compared(from, to, rows) : [nameOf(to), provenance(to)]), offers()),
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

const nameOf = ({ pin, layer }) =>
  isNumber(pin) ? `Version ${layer.version}` : `Snapshot ${pin} (version ${layer.version})`;

const provenance = (side) =>
  paragraph(
    `${nameOf(side)}: `,
    named(format.origin(side.origin)),
    `, at ${format.moment(side.layer.updated_at)}`,
    `, after ${format.counted(side.layer.num_batches_tracked, "batch", "batches")}.`,
  );

/** A title and its story. */
function compared(from, to, rows) {
  const changed = rows.filter((row) => row.size > 0);
  const settings = changedSettings(from.layer, to.layer);
  const same = settings.length ? "Only the baseline or the settings differ" : "Nothing differs";
  const title = changed.length ? [named(format.channelName(rows[0])), ` differs most: ${changeOf(rows[0])}`] : same;
  const facts = [
    changed.length > 0 && `${format.count(changed.length)} of ${format.counted(rows.length, "channel")} differ. `,
    settings.length > 0 && `Changed: ${settings.join(", ")}.`,
  ];
  return [title, [provenance(from), provenance(to), paragraph(facts)]];
}

/** Offered when the earlier side is a tag, unless the later one is the version that is known to be `unfit`. */
function promotion(name, from, to, unfit) {
  if (!from || isNumber(from.pin) || [from.layer.version, unfit].includes(to.layer.version)) return null;
  return [
    paragraph(`To promote ${pinName(to.pin)}, move the tag ${from.pin} to it:`),
    bnserve("snapshot", name, from.pin, isNumber(to.pin) ? "--version" : "--from", to.pin, "--replace"),
  ];
}

function wayBack(name, sides, current) {
  const { pin } = sides.find((side) => side && side.layer.version !== current) ?? {};
  return (
    pin && [
      paragraph(`To go back, make ${pinName(pin)} the next version. No tag moves:`),
      bnserve("rollback", name, pin),
    ]
  );
}

function channelColumns(from, to) {
  const running = (side) => (row) => runningOf(side.layer, row.index);
  const parameter = (field) => (row) => format.number(to.layer[field]?.[row.index] ?? null);
  return [
    ["Channel", (row) => named(format.channelName(row)), "name"],
    from && ["Change", changeOf, "name"],
    from && [`Mean ± σ in ${pinName(from.pin)}`, running(from), "number roomy"],
    [`Mean ± σ in ${pinName(to.pin)}`, running(to), "number"],
    ["γ", parameter("weight"), from ? "number wide" : "number"],
    ["β", parameter("bias"), from ? "number wide" : "number"],
    ["Values seen", (row) => format.count(to.layer.count[row.index]), "number wide"],
  ].filter(Boolean);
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
