// One word for an alarm, and another for drift. Only the first kind can call for action.

import { html } from "./dom.js";
import * as format from "./format.js";
import { anchor, callout } from "./parts.js";
import { link } from "./route.js";

const TONES = {
  incident: ["Incident", "bad"],
  refused: ["Refused", "warning"],
  unfit: ["Do not promote", "warning"],
  paused: ["Paused", "warning"],
  learning: ["Learning", "calm"],
  watching: ["Watching", "good"],
  idle: ["No traffic", "faint"],
  drifted: ["Drifted", "calm"],
  source: ["Drifted source", "calm"],
  unconfirmed: ["Unconfirmed", "faint"],
  steady: ["Steady", "faint"],
  unusual: ["Unusual", "bad"],
  open: ["Open", "bad"],
  ended: ["Ended", "faint"],
  accepted: ["Accepted", "faint"],
};

export const labelOf = (status) => TONES[status][0];
export const badge = (status) => html("span", { class: `badge ${TONES[status][1]}` }, labelOf(status));

/** Every page takes an alarm's word from here. `verdicts` are the present drift reports of its layers. */
export function statusOf(alarm, refused, verdicts) {
  if (alarm.open) return "incident";
  if (refused.length) return "refused";
  if (verdicts.some((verdict) => verdict.latest_misfit)) return "unfit";
  const hasTraffic = alarm.feeds.learning > 0 || verdicts.some((verdict) => verdict.samples);
  return alarm.state === "learning" && !hasTraffic ? "idle" : alarm.state;
}

/** Without a `threshold`, as for a model, the score says nothing by itself. */
export function driftOf(verdict) {
  if (!verdict?.samples) return "idle";
  if (verdict.drifted) return "drifted";
  if (verdict.drifted_sources?.length || verdict.sources?.some((source) => source.drifted)) return "source";
  return verdict.score > verdict.threshold ? "unconfirmed" : "steady";
}

export const blindWarning = (blind) =>
  blind.length > 0 &&
  callout(
    "bad",
    `The monitor is blind, since ${blind.join(" and ")} traffic fails. `,
    "A fault can go unseen. The server’s log says why.",
  );

export const misfitWarning = (layer, misfit) =>
  callout(
    "warning",
    ["Do not promote the latest version of ", anchor(link({ page: "layers/versions", name: layer }), layer), ". "],
    `It would fit the pinned traffic ${format.score(misfit)} worse than the version that serves it.`,
  );
