// A model's trouble in plain words, and what to do about it.

import { adapt, bnserve, publishBaseline } from "./commands.js";
import * as format from "./format.js";
import { POOLED, sourceName } from "./names.js";
import { anchor, paragraph, some } from "./parts.js";
import { refusedInFull } from "./refusals.js";
import { WINDOWS, link, linkHere } from "./route.js";

export const layerLink = ({ name }, { source }) => link({ page: "layers", name, source });

/** The drifted layer whose start is the median one. */
export function typicalStart(layers) {
  const dated = layers.filter((layer) => layer.since).sort((a, b) => Date.parse(a.since) - Date.parse(b.since));
  return dated[Math.floor((dated.length - 1) / 2)] ?? null;
}

export function modelDiagnosis(view) {
  const { drift, everything, route, status, whole, name } = view;
  const found = drift.drifted ? trouble(view) : calm(view);
  const others = everything.sources.filter(({ source, drifted }) => drifted && source !== route.source);
  const source = ({ source, kind }) => [anchor(linkHere({ source }), sourceName(source)), kind && ` (${kind})`];
  const steady = everything.sources.filter(({ drifted }) => !drifted).length;
  const lacksBaseline = whole && drift.against === "statistics";
  const story = [
    found.story,
    others.length > 0 &&
      paragraph(route.source ? "Other drifted sources: " : "Drifted sources: ", some(others, source), "."),
    steady > 0 &&
      steady < everything.sources.length &&
      paragraph(`${format.counted(steady, "source is", "sources are")} steady.`),
    lacksBaseline && paragraph("Not every layer has a baseline, so only a broad shift is seen."),
  ];
  const baseline = lacksBaseline && [
    paragraph("Publish the model with a few hundred normal inputs:"),
    publishBaseline(name),
  ];
  return { status, title: found.title, story, advice: found.advice ?? (baseline || null) };
}

function calm(view) {
  const { status, layers, route, everything } = view;
  const window = `the last ${WINDOWS.get(route.window)}`;
  if (status === "idle") return { title: "No traffic", story: paragraph(`No rows were served in ${window}.`) };
  if (status === "refused") {
    const refused = layers.filter((layer) => layer.status === "refused");
    const story = paragraph(
      "No rows were served by ",
      layerLinks(refused, route),
      `. ${refusedInFull(refused.flatMap((layer) => layer.refused))}`,
    );
    return { title: "Batches are refused", story, advice: paragraph("Read the error that the caller gets.") };
  }
  if (status === "source") {
    const bad = everything.sources.filter(({ drifted }) => drifted);
    const advice = paragraph(
      "Open ",
      anchor(linkHere({ source: bad[0].source }), sourceName(bad[0].source)),
      " for its own verdict.",
    );
    return { title: "A source has drifted, but not the model as a whole", story: null, advice };
  }
  const aside =
    layers.some((layer) => layer.drifted) && " Single channels have drifted, but among so many a few always do.";
  return { title: "Nothing has drifted", story: paragraph(`Typical channels were as usual in ${window}.`, aside) };
}

const layerLinks = (layers, route) => some(layers, (layer) => anchor(layerLink(layer, route), layer.name));

function trouble(view) {
  const { drift, layers, route, whole } = view;
  const having = (reason) => layers.filter((layer) => layer.reasons.includes(reason));
  const [drifted, spoilt, start] = [
    layers.filter((layer) => layer.drifted),
    having("statistics"),
    typicalStart(layers),
  ];
  const began =
    start && ` It began at about ${format.moment(start.since)}${start.maybe_earlier ? ", or earlier" : ""}.`;
  if (whole && spoilt.length && (!drift.kind || 2 * spoilt.length > drifted.length)) {
    const story = paragraph("The statistics no longer fit in ", layerLinks(spoilt, route), ".", began);
    return { title: "The statistics have moved, not the traffic", story, advice: rollbackAdvice(view) };
  }
  if (drift.kind) return BY_KIND[drift.kind](view, began);
  const culprits = whole ? having("missing") : drifted;
  return {
    title: whole ? "Values have gone missing" : `${format.counted(drifted.length, "layer has", "layers have")} drifted`,
    story: paragraph("See ", layerLinks(culprits, route), ".", began),
    advice: paragraph("Open the layer. It names the channel, the reason and the remedy."),
  };
}

const BY_KIND = {
  input({ name, route, everything, snapshots }, began) {
    const bad = everything.sources.filter(({ source, drifted }) => drifted && source !== POOLED);
    const source = route.source === POOLED ? null : (route.source ?? (bad.length === 1 ? bad[0].source : null));
    const tag = (snapshots.find(({ tag }) => tag === "prod") ?? (snapshots.length === 1 ? snapshots[0] : null))?.tag;
    return {
      title: source ? `The input from ${source} has changed` : "The input has changed",
      story: paragraph(
        "The early layers have moved. That points to the sensor, the light, compression or preprocessing.",
        began,
      ),
      advice: [
        paragraph(
          `Mend the cause. Until then, adapt a copy of the model to 64 or more ${source ? `of ${source}’s` : "such"} inputs:`,
        ),
        adapt(name, tag, source),
      ],
    };
  },
  content: ({ name }, began) => ({
    title: "The content has changed",
    story: paragraph(
      "Only the deep layers have moved. The model sees other subjects than those of its baseline.",
      began,
    ),
    advice: [
      paragraph("Check its accuracy, and do not adapt. If these subjects are normal now, take a new baseline:"),
      publishBaseline(name),
    ],
  }),
};

function rollbackAdvice({ name, goodTag: tag }) {
  if (!tag)
    return paragraph(
      "No snapshot is known to be from before the damage. Open a layer for its last good version, or publish the model again.",
    );
  const compare = anchor(link({ page: "models/snapshots", name, from: tag }), "See what has changed since");
  return [
    paragraph(
      `Roll back to ${tag}, the newest snapshot from before the damage. `,
      compare,
      ". Traffic that is pinned to a tag follows only if you move that.",
    ),
    bnserve("rollback", name, tag, "--model"),
  ];
}
