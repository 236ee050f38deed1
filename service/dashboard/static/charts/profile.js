// γ or β, channel by channel.

import { bars } from "./bars.js";
import * as format from "../format.js";

export function profile(values, initial, { layer, channel }, width) {
  if (!values) return "This layer is not affine.";
  if (values.every((value) => value === initial)) return `${initial} in every channel, as at the start.`;
  const describe = ({ first, last, least, most }) =>
    first === last
      ? { title: layer.config.feature_names?.[first] ?? `channel ${first}`, facts: { Value: format.number(least) } }
      : { title: `channels ${first}–${last}`, facts: { Greatest: format.number(most), Least: format.number(least) } };
  const classOf = (first, last) => first <= channel?.index && channel.index <= last && "selected";
  return bars({ values, level: initial, describe, classOf }, width);
}
