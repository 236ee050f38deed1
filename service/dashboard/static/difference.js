// How two versions of a layer differ.

import * as format from "./format.js";

const sigmaOf = (layer, index) => layer.sigma?.[index] ?? Math.sqrt(layer.running_var[index] + layer.config.eps);

/** For each channel, the drift score of the second version's statistics against the first's, and whether γ or β differ. */
export const differences = (from, to) =>
  to.running_mean.map((mean, index) => {
    const sigma = sigmaOf(from, index);
    const score = Math.hypot((mean - from.running_mean[index]) / sigma, sigmaOf(to, index) / sigma - 1);
    const learnt = ["weight", "bias"].some((field) => from[field]?.[index] !== to[field]?.[index]);
    return { index, name: to.config.feature_names?.[index] ?? null, score: Math.min(score, Number.MAX_VALUE), learnt };
  });

export const mostChanged = (a, b) => b.score - a.score || b.learnt - a.learnt;

/** "momentum 0.1 → 0.01" for each setting that differs. */
export const changedSettings = (from, to) =>
  ["momentum", "eps", "frozen", "drift_threshold"]
    .filter((key) => from.config[key] !== to.config[key])
    .map((key) => `${key} ${from.config[key]} → ${to.config[key]}`);

export const runningOf = (layer, index) =>
  format.moments({ mean: layer.running_mean[index], var: layer.running_var[index] });
