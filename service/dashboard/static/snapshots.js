// Two snapshots of a model, or one and its current versions, compared layer by layer.

import { reader } from "./api.js";
import { bnserve } from "./commands.js";
import { differences, mostChanged } from "./difference.js";
import { html, update } from "./dom.js";
import * as format from "./format.js";
import { listing, matching } from "./listing.js";
import { anchor, chooser, finding, heading, named, paragraph, scoreBar } from "./parts.js";
import { link, linkHere } from "./route.js";

const CURRENT = "the current versions";

export function snapshotsPage(name) {
  const [top, verdict] = [html("div", { class: "heading" }), html("div")];
  const end = (label, key) => chooser(label, CURRENT, (tag) => location.assign(linkHere({ [key]: tag })));
  const ends = { from: end("From", "from"), to: end("To", "to") };
  const layers = listing({ title: "Layers", noun: "layers", pageSize: 25, keyOf: (layer) => layer.name });
  const controls = html("div", { class: "controls" }, ends.from.element, ends.to.element);
  const content = html("div", { class: "stack" }, top, controls, verdict, layers.element);

  return async function refresh(route, signal) {
    const read = reader("models", name, signal);
    const tags = (await read("/snapshots")).snapshots.map(({ tag }) => tag);
    const unknown = [route.from, route.to].find((tag) => tag && !tags.includes(tag));
    const sides = await Promise.all(
      (unknown ? [] : [route.from, route.to]).map((snapshot) => read("", { snapshot, partial: true })),
    );
    signal.throwIfAborted();
    update(
      top,
      heading([[link({ page: "models", name }), name]], "Snapshots", null, [format.counted(tags.length, "snapshot")]),
    );
    for (const key of ["from", "to"])
      ends[key].show(
        tags.map((tag) => [tag, tag]),
        route[key],
      );
    layers.element.hidden = Boolean(unknown);
    if (unknown) {
      update(
        verdict,
        finding({
          status: "idle",
          title: "No such snapshot",
          story: paragraph("The model has no tag ", named(unknown), "."),
        }),
      );
      return content;
    }
    const rows = paired(...sides);
    update(verdict, finding(summary(name, route, rows)));
    layers.show({ columns: columns(route), find: (text) => matching(rows, text, (layer) => [layer.name]) });
    return content;
  };
}

/** In the model's order. A layer that one side lacks has no `worst` channel. */
function paired(earlier, later) {
  const rows = new Map(later.layers.map((to) => [to.name, { name: to.name, to }]));
  for (const from of earlier.layers) {
    const to = rows.get(from.name)?.to;
    const worst = to && differences(from, to).reduce((a, b) => (mostChanged(a, b) > 0 ? b : a));
    rows.set(from.name, { name: from.name, from, to, worst });
  }
  return [...rows.values()];
}

function summary(name, { from, to }, rows) {
  const changed = rows.filter(({ worst }) => !worst || worst.score > 0 || worst.learnt);
  const tag = from ?? to;
  return {
    status: "idle",
    title: changed.length
      ? `${format.count(changed.length)} of ${format.counted(rows.length, "layer")} differ`
      : "No layer differs",
    story: paragraph(
      `From ${from ?? CURRENT} to ${to ?? CURRENT}. Open a layer for its channels, and for who made each version.`,
    ),
    adviceTitle: "To go back",
    advice: tag && [
      paragraph(`This makes ${tag} every layer’s next version:`),
      bnserve("rollback", name, tag, "--model"),
    ],
  };
}

function columns(route) {
  const pin = (row, end) => row[end] && (route[end] ?? row[end].version);
  const open = (row) =>
    anchor(
      link({
        page: "layers/versions",
        name: row.name,
        from: row.to && pin(row, "from"),
        to: pin(row, "to") ?? pin(row, "from"),
      }),
      row.name,
    );
  return [
    ["Layer", open, "name"],
    ["Versions", ({ from, to }) => `${from?.version ?? "absent"} → ${to?.version ?? "absent"}`],
    ["Largest change", ({ worst, to }) => scoreBar(worst?.score ?? null, worst?.score > to?.config.drift_threshold)],
    [
      "In",
      ({ worst }) => (worst?.score > 0 ? named(format.channelName(worst)) : worst?.learnt && "γ or β"),
      "name roomy",
    ],
  ];
}
