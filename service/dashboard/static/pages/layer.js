// One layer: its incidents and traffic, its keys, its drift and its versions.

import { alarmFacts, alarmSection, readAlarm } from "./alarm.js";
import { reader } from "../api.js";
import { plot } from "../charts/chart.js";
import { update } from "../dom.js";
import * as format from "../format.js";
import { keyListing, readKeys } from "./keys.js";
import { driftSection } from "./layer-drift.js";
import { snapshotTable, versionTable } from "./layer-tables.js";
import { anchor, callout, card, heading, named, pair, slot, stack } from "../parts.js";
import { profile } from "../charts/profile.js";
import { link, linkHere } from "../route.js";
import { badge, statusOf } from "../status.js";
import { readDrift } from "./traffic.js";

const VERSIONS_SHOWN = 6;

export function layerPage(name) {
  const [top, aside, allVersions] = [slot("div", "heading"), stack(), slot("span")];
  const [alarm, keys, drift] = [alarmSection(), keyListing(), driftSection()];
  const [versions, snapshots] = [slot("div", "scrolls short"), slot("div", "scrolls short")];
  const [weight, bias] = [plot("Weight by channel"), plot("Bias by channel")];
  const content = stack(
    [top, alarm.element, keys.element, aside, drift.element],
    pair(card("Latest versions", allVersions, versions), card("Snapshots", null, snapshots)),
    pair(weight.element, bias.element),
  );
  let layer = null; // a wide one is large, so it is read again only when it has a new version

  async function load(route, signal) {
    const read = reader("layers", name, signal);
    const watched = await readAlarm(name, route, signal);
    if (watched.own?.watches === "model" && !watched.own.layers.includes(name)) return null;
    const [{ versions }, { snapshots }, reports, keys] = await Promise.all([
      read("/versions", { limit: VERSIONS_SHOWN }),
      read("/snapshots"),
      readDrift(read, route, { source: route.source, pinned_to: route.pin }),
      watched.own?.watches === "table" && readKeys(watched.own, watched.incidents, signal),
    ]);
    const latest = versions[0].version;
    if (layer?.version !== latest) layer = await read("", { min_version: latest }); // another worker may answer
    const unfit = reports.present?.latest_misfit ? [{ ...reports.present, name }] : [];
    const view = { ...watched, ...reports, route, layer, versions, snapshots, keys, unfit };
    return { ...view, ...(await drift.load(read, view)) };
  }

  return async function refresh(route, signal) {
    const view = await load(route, signal);
    signal.throwIfAborted();
    if (!view) {
      location.replace(linkHere({ page: "models" }));
      return content;
    }
    update(top, headline(view));
    alarm.show(view);
    keys.show(view.keys);
    const isOnlyAKey = view.key !== null && !view.own && !view.everything?.samples;
    update(aside, isOnlyAKey && callout("calm", "A key’s rows count as the traffic of ", ownerLink(view), "."));
    drift.element.hidden = isOnlyAKey || !view.history;
    if (!drift.element.hidden) drift.show(view);
    update(allVersions, anchor(link({ page: "layers/versions", name }), "All versions"));
    update(versions, versionTable(view));
    update(snapshots, snapshotTable(view));
    weight.show({ title: "Weight γ" }, (width) => profile(layer.weight, 1, view, width));
    bias.show({ title: "Bias β" }, (width) => profile(layer.bias, 0, view, width));
    return content;
  };
}

function ownerAddress({ owner, route: { source, until } }) {
  return link({ page: owner.watches === "model" ? "models" : "layers", name: owner.name, source, until });
}

const ownerLink = (view) => anchor(ownerAddress(view), view.owner.name);

/** A layer that belongs to a model or a table has no status of its own, so that no two pages disagree. */
function headline(view) {
  const { layer, own, owner, key, refused, present, incidents } = view;
  const { config } = layer;
  const hasOpen = incidents.some(({ state }) => state === "open");
  const hasOwnAlarm = own && own.watches !== "model";
  const status = hasOwnAlarm ? statusOf(own, refused, present ? [present] : []) : hasOpen && "incident";
  return heading(owner ? [[ownerAddress(view), owner.name]] : [], named(key ?? layer.name), status && badge(status), [
    key !== null && `the layer ${layer.name}`,
    format.counted(config.num_features, "channel"),
    ...(own ? alarmFacts(own) : []),
    config.averaging === "ema" ? `momentum ${config.momentum}` : `${config.averaging} averaging`,
    config.scaling === "standard" ? "standard scaling" : `eps ${format.number(config.eps)}`,
    config.frozen && "frozen",
  ]);
}
