// How two versions of a layer differ.

import * as format from "./format.js";

const PARAMETERS = { γ: "weight", β: "bias" };

const sigmaOf = (layer, index) => layer.sigma?.[index] ?? Math.sqrt(layer.running_var[index] + layer.config.eps);

/**
 * Each channel's `score`, which is the drift of the second version's statistics against the first's, its changes of
 * γ and β in words, and a `size` that ranks changes of both kinds. The largest comes first.
 */
export function differences(from, to) {
  const rows = to.running_mean.map((mean, index) => {
    const sigma = sigmaOf(from, index);
    const score = Math.hypot((mean - from.running_mean[index]) / sigma, sigmaOf(to, index) / sigma - 1);
    const learnt = Object.entries(PARAMETERS)
      .map(([symbol, field]) => ({ symbol, before: from[field]?.[index], after: to[field]?.[index] }))
      .filter(({ before, after }) => before !== after);
    const moves = learnt.map(({ before, after }) => Math.abs(after - before));
    return {
      index,
      name: to.config.feature_names?.[index] ?? null,
      score: Math.min(score, Number.MAX_VALUE),
      size: Math.min(Math.max(score, ...moves), Number.MAX_VALUE),
      learnt,
    };
  });
  return rows.sort((a, b) => b.size - a.size);
}

/** "6.00 σ, γ 1 → −5" */
export const changeOf = ({ score, learnt }) =>
  [
    ...(score > 0 || !learnt.length ? [format.score(score)] : []),
    ...learnt.map(({ symbol, before, after }) => {
      const [then, now] = [before, after].map((value) => format.number(value, Math.abs(after - before)));
      return `${symbol} ${then} → ${now}`;
    }),
  ].join(", ");

const settingsOf = ({ config: { momentum, eps, frozen, drift_threshold }, baseline_version = null }) => ({
  baseline: baseline_version === null ? "none" : `of version ${baseline_version}`,
  ...{ momentum, eps, frozen, drift_threshold },
});

/** "momentum 0.1 → 0.01" for each setting that differs, and the same for the baseline. */
export function changedSettings(from, to) {
  const [before, after] = [from, to].map(settingsOf);
  const changed = Object.keys(before).filter((key) => before[key] !== after[key]);
  return changed.map((key) => `${key} ${before[key]} → ${after[key]}`);
}

export const runningOf = (layer, index) =>
  format.moments({ mean: layer.running_mean[index], var: layer.running_var[index] });
