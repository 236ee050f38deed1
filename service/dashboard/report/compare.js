// The report of `bnserve compare`: each column's verdict, and its values over those that it is compared with.

import { plot } from "../static/charts/chart.js";
import { distribution, distributionLegend } from "../static/charts/distribution.js";
import { html } from "../static/dom.js";
import * as format from "../static/format.js";
import { DRIFT_COLUMNS } from "../static/pages/layer-tables.js";
import { card, named, pair, table } from "../static/parts.js";
import { notes, report, showReport } from "./frame.js";

const reasonsOf = ({ reasons, unusual }) =>
  [reasons.join(", "), unusual?.length > 0 && `unusual: ${unusual.join(", ")}`].filter(Boolean).join("; ");

const COLUMNS = [...DRIFT_COLUMNS, ["Mean ± σ", format.moments, "number wide"]];

function listed(title, heading, rows) {
  const columns = [[heading, (row) => named(row.sentence), "sentence"], ...COLUMNS];
  return rows.length > 0 && card(title, null, html("div", { class: "scrolls" }, table(columns, rows)));
}

function picture(row) {
  const sides = [
    { ...row.reference, kind: "baseline" },
    { ...row, name: "File", kind: "live" },
  ];
  const drawn = plot(`The values of ${row.title}`);
  const heading = { title: row.title, remark: reasonsOf(row), legend: distributionLegend(sides) };
  drawn.show(heading, (width) => distribution(sides, width));
  return drawn.element;
}

showReport(
  listed("Columns", "Column", report.columns),
  listed("Keys in trouble, each by its worst column", "Key and column", report.keys),
  notes,
  pair([...report.keys, ...report.columns].filter((row) => row.reference).map(picture)),
);
