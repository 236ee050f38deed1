// The pictures that prove an incident. Its page and a backtest's report both show them.

import { plot } from "./chart.js";
import { course, courseLegend, measureName } from "./course.js";
import { distribution, distributionLegend } from "./distribution.js";
import * as format from "../format.js";
import { partOf } from "../names.js";
import { pair } from "../parts.js";

/** A whole model's channel also needs its layer. */
export const channelTitle = (incident, channel) =>
  format.channelName(channel) + (incident.kind ? ` of ${channel.layer}` : "");

export const isAboutVolume = ({ reasons }) => reasons.some((reason) => ["volume", "silent"].includes(reason));

/** A channel's measure over time, beside its values during the incident over those before. */
export function channelPictures() {
  const [overTime, values] = [plot("The measure over time"), plot("The values before and during")];
  return {
    element: pair(overTime.element, values.element),
    show(incident, channel, leftOut) {
      const { measure, steps, before, during } = channel;
      const title = channelTitle(incident, channel);
      const witness = partOf(channel) === partOf({ ...incident, delivery: false }) ? "" : `, for ${partOf(channel)}`;
      overTime.show(
        { title, remark: measureName(measure, channel.of) + witness, legend: courseLegend(measure) },
        (width) => course({ measure, steps, leftOut, incidents: [incident] }, width),
      );
      const sides = [
        before && { ...before, name: "Before", kind: "baseline" },
        during && { ...during, name: "During", kind: "unusual" },
      ].filter(Boolean);
      values.element.hidden = sides.length === 0; // a category's mix and a relation are about no values
      const remark = before ? "its values" : "its values; none from before were kept";
      if (values.element.hidden) return;
      values.show({ title, remark, legend: distributionLegend(sides) }, (width) => distribution(sides, width));
    },
  };
}

export function showRows(rowsPlot, incident, { rows: steps, left_out: leftOut }) {
  rowsPlot.show({ title: "Rows", remark: "in each step", legend: courseLegend("rows") }, (width) =>
    course({ measure: "rows", steps, leftOut, incidents: [incident], height: 170 }, width),
  );
}
