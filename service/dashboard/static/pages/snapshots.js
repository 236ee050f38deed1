// Two snapshots of a model, or one and its current versions, compared layer by layer.

import { reader, unlessBlind } from "../api.js";
import { bnserve } from "../commands.js";
import { changeOf, changedSettings, differences } from "../difference.js";
import { html, update } from "../dom.js";
import * as format from "../format.js";
import { listing, matching } from "../listing.js";
import { anchor, chooser, finding, heading, named, paragraph, slot, stack } from "../parts.js";
import { link, linkHere } from "../route.js";
import { misfitWarning } from "../status.js";

const CURRENT = "the current versions";

export function snapshotsPage(name) {
  const [top, verdict] = [slot("div", "heading"), stack()];
  const end = (label, key) => chooser(label, CURRENT, (tag) => location.assign(linkHere({ [key]: tag })));
  const ends = { from: end("From", "from"), to: end("To", "to") };
  const layers = listing({ title: "Layers", noun: "layers", pageSize: 25, keyOf: (layer) => layer.name });
  const content = stack(
    top,
    html("div", { class: "controls" }, ends.from.element, ends.to.element),
    verdict,
    layers.element,
  );

  return async function refresh(route, signal) {
    const read = reader("models", name, signal);
    const tags = (await read("/snapshots")).snapshots.map(({ tag }) => tag);
    const unknown = [route.from, route.to].find((tag) => tag && !tags.includes(tag));
    const [drift, ...sides] = await Promise.all([
      read("/drift", { window: route.window }).catch(unlessBlind),
      ...(unknown ? [] : [route.from, route.to]).map((snapshot) => read("", { snapshot, partial: true })),
    ]);
    signal.throwIfAborted();
    const trail = [[link({ page: "models", name }), name]];
    update(top, heading(trail, "Snapshots", null, [format.counted(tags.length, "snapshot")]));
    const choices = tags.map((tag) => [tag, tag]);
    for (const key of ["from", "to"]) ends[key].show(choices, route[key]);
    layers.element.hidden = Boolean(unknown);
    if (unknown) {
      update(verdict, finding("No such snapshot", paragraph("The model has no tag ", named(unknown), ".")));
      return content;
    }
    const rows = paired(...sides);
    const unfit = drift?.layers.find((layer) => layer.latest_misfit);
    update(verdict, unfit && misfitWarning(unfit.name, unfit.latest_misfit), summary(name, route, rows, unfit));
    layers.show({ columns: columns(route), find: (text) => matching(rows, text, (layer) => [layer.name]) });
    return content;
  };
}

/** Those that differ first, and else in the model's order. */
function paired(earlier, later) {
  const rows = new Map(later.layers.map((to) => [to.name, { name: to.name, to, differs: true }]));
  for (const from of earlier.layers) {
    const to = rows.get(from.name)?.to;
    const [worst, settings] = to ? [differences(from, to)[0], changedSettings(from, to)] : [];
    rows.set(from.name, {
      name: from.name,
      from,
      to,
      worst,
      settings,
      differs: !to || worst.size + settings.length > 0,
    });
  }
  return [...rows.values()].sort((a, b) => b.differs - a.differs);
}

function summary(name, { from, to }, rows, unfit) {
  const changed = rows.filter((row) => row.differs).length;
  const tag = from ?? to;
  const promotion = from &&
    (to || !unfit) && [
      paragraph(`To promote ${to ?? CURRENT}, move the tag ${from}:`),
      bnserve("snapshot", name, from, ...(to ? ["--from", to] : []), "--replace", "--model"),
    ];
  const wayBack = [
    paragraph(`To go back, make ${tag} every layer’s next version. No tag moves:`),
    bnserve("rollback", name, tag, "--model"),
  ];
  return finding(
    changed ? `${format.count(changed)} of ${format.counted(rows.length, "layer")} differ` : "No layer differs",
    paragraph(
      `From ${from ?? CURRENT} to ${to ?? CURRENT}. Open a layer for its channels, and for who made each version.`,
    ),
    changed > 0 && [promotion, wayBack],
  );
}

function columns(route) {
  const pin = (row, end) => row[end] && (route[end] ?? row[end].version);
  const range = (row) => ({ from: row.to && pin(row, "from"), to: pin(row, "to") ?? pin(row, "from") });
  const change = ({ worst, settings = [] }) => [
    worst?.size > 0 && [named(format.channelName(worst)), `: ${changeOf(worst)}`],
    html("small", {}, settings.join(", ")),
  ];
  return [
    ["Layer", (row) => anchor(link({ page: "layers/versions", name: row.name, ...range(row) }), row.name), "name"],
    ["Versions", ({ from, to }) => `${from?.version ?? "absent"} → ${to?.version ?? "absent"}`],
    ["Largest change", change, "name"],
  ];
}
