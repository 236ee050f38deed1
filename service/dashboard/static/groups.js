// The overview's rows: each model with its layers, and the layers that belong to none.

import { matching } from "./listing.js";
import { ownerOf } from "./names.js";
import { refusesTraffic } from "./refusals.js";
import { statusOf, urgency } from "./status.js";

const MEMBERS_SHOWN = { whole: 3, loose: 8 }; // a whole model's verdict stands for its layers'

const byName = (lines) => new Map(lines.map((line) => [line.name, line]));

/** Among steady rows the score is chance, and sorting by it would shuffle them with every refresh. */
const scoreOf = ({ status, verdict }) => (status === "steady" ? 0 : (verdict?.score ?? 0));
const mostUrgent = (a, b) =>
  urgency(a.status) - urgency(b.status) || scoreOf(b) - scoreOf(a) || (a.name < b.name ? -1 : 1);

export function grouped(layers, models, ranking, refusals) {
  const [verdicts, modelVerdicts] = [byName(ranking.layers), byName(ranking.models)];
  const groups = byName(
    models.map(({ name, whole }) => ({ key: `model ${name}`, kind: "model", name, whole, members: [] })),
  );
  const alone = [];
  for (const layer of layers) {
    const { name } = layer;
    const [verdict, refused, owner] = [verdicts.get(name), refusals.get(name), groups.get(ownerOf(name, groups))];
    const row = {
      key: name,
      kind: owner && "member",
      name,
      layer,
      verdict,
      refused,
      status: statusOf(verdict, refusesTraffic(refused)),
    };
    (owner?.members ?? alone).push(row);
  }
  for (const group of groups.values()) {
    group.members.sort(mostUrgent);
    group.verdict = modelVerdicts.get(group.name);
    group.status = statusOf(group.verdict);
    if (group.status !== "drifted" && group.members.some(({ status }) => status === "refused"))
      group.status = "refused";
  }
  return [...groups.values(), ...alone].sort(mostUrgent);
}

/** A model's row comes before its layers. Unless it was chosen, or something is sought, only the first few follow. */
export function filtered(groups, text, { model, status }) {
  const wanted = (rows) =>
    matching(status ? rows.filter((row) => row.status === status) : rows, text, (row) => [row.name]);
  const [exact, others] = [[], []];
  for (const group of groups.filter(({ name, members }) => !model || (members && name === model))) {
    const members = wanted(group.members ?? []);
    if (!members.length && !wanted([group]).length) continue;
    const most = model || text ? Infinity : MEMBERS_SHOWN[group.whole ? "whole" : "loose"];
    const rest = { key: `rest ${group.name}`, kind: "member rest", name: group.name, count: members.length - most };
    const isExact = [group, members[0]].some((row) => row?.name.toLowerCase() === text);
    (isExact ? exact : others).push([group], rest.count > 1 ? [...members.slice(0, most), rest] : members);
  }
  return exact.concat(others).flat();
}
