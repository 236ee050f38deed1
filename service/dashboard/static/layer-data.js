// Reads all that a layer's page shows, and settles which channel it follows.

import { list, reader } from "./api.js";
import { lookback } from "./lookback.js";
import { POOLED, ownerOf, pinKey } from "./names.js";
import { refusals, refusesTraffic } from "./refusals.js";
import { amend } from "./route.js";
import { statusOf } from "./status.js";

const VERSIONS_SHOWN = 6;

/** A channel without values has no score, yet nothing could be worse. */
const badness = ({ score, drifted }) => score ?? (drifted ? Number.MAX_VALUE : -1);
const worstFirst = (a, b) => b.drifted - a.drifted || badness(b) - badness(a);

/** Makes a `load(route, signal)`. It calls `show` with the view, and again if a look back has more to say. */
export function layerLoader(name, show) {
  let [layer, model, view, automatic] = [null, undefined, null, null];
  let [reports, lastRoute] = [null, null];
  const farthest = lookback(() => view && present(view));

  /** The URL names the followed channel. One that the page chose itself gives way to one that has drifted. */
  function follow(route, { channels, drifted }, ranking) {
    const given = channels[route.channel];
    if (given && !(given.index === automatic && drifted && !given.drifted)) return given;
    automatic = ranking[0].index;
    amend({ channel: automatic });
    return ranking[0];
  }

  async function readReports(read, route, signal) {
    const [{ versions }, { snapshots }, refused] = await Promise.all([
      read("/versions", { limit: VERSIONS_SHOWN }),
      read("/snapshots"),
      refusals(name, route.window, signal),
    ]);
    const fresh = { min_version: versions[0].version }; // another worker may answer the next request
    if (layer?.version !== versions[0].version) layer = await read("", fresh);
    if (model === undefined) {
      const models = await list("models", { prefix: name.split(".")[0] }, signal);
      model = ownerOf(name, new Set(models.map((each) => each.name)));
    }
    const query = { ...fresh, window: route.window, source: route.source, pinned_to: route.pin };
    const drift = await read("/drift", query);
    const everything = route.source || route.pin ? await read("/drift", { ...fresh, window: route.window }) : drift;
    const leads = ({ index }) => index === drift.worst_channel.index; // the one that the overview and alerts name
    const ranking = drift.channels.toSorted((a, b) => leads(b) - leads(a) || worstFirst(a, b));
    return { layer, model, versions, snapshots, refused: refused.get(name), query, drift, everything, ranking };
  }

  function present(shown) {
    const query = { ...shown.query, channels: shown.channel.index, pinned_to: shown.pin };
    const change = farthest(reader("layers", name, new AbortController().signal), query, shown.history.explanation);
    const spoiler = [shown.spoiler, ...shown.versions].find((each) => each?.version === change.last_good?.version + 1);
    view = shown;
    show({ ...shown, change, spoiler });
  }

  return async function load(route, signal) {
    const read = reader("layers", name, signal);
    // Choosing another channel need not wait for all the others to be judged again.
    const onlyChannelDiffers =
      lastRoute &&
      lastRoute.channel !== route.channel &&
      ["window", "source", "pin"].every((key) => lastRoute[key] === route[key]);
    [view, lastRoute] = [null, null];
    if (!onlyChannelDiffers) reports = await readReports(read, route, signal);
    signal.throwIfAborted();
    const { drift, everything, ranking, query, refused, snapshots } = reports;
    const channel = follow(route, drift, ranking);
    const history = await read("/history", { ...query, channels: channel.index });
    const good = history.explanation.last_good;
    const spoiler = good && (await read("/versions", { before: good.version + 2, limit: 1 })).versions[0];
    signal.throwIfAborted();
    lastRoute = { ...route, channel: channel.index };
    const pin = route.pin ?? decidingPin(drift);
    // The traffic of a deleted tag or an expired version is held against the current version.
    const pinned = snapshots.some(({ tag }) => tag === pin) || pin === String(drift.reference_version);
    const served = drift.pins.reduce((sum, each) => sum + each.samples, 0);
    const status = statusOf(drift, refusesTraffic(refused) && !everything.samples);
    present({ ...reports, route, channel, history, spoiler, pin, pinned, served, status });
  };
}

/** The one that the report's top-level fields describe: the worst drifted with a tenth of the rows, else the busiest. */
function decidingPin({ pins }) {
  const enough = pins.reduce((sum, pin) => sum + pin.samples, 0) / 10;
  const candidates = pins.filter((pin) => pin.snapshot !== POOLED);
  const drifted = candidates.filter((pin) => pin.drifted && pin.samples >= enough).sort((a, b) => b.score - a.score);
  return pinKey(drifted[0] ?? candidates[0] ?? {});
}
