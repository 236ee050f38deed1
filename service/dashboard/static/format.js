// Numbers, times and names as people read them.

export const NOTHING = "–";

const whole = new Intl.NumberFormat("en");
const timeZone = document.documentElement.dataset.zone; // a report sets it; the dashboard has the browser's
const timeWriter = (options) => {
  const writer = new Intl.DateTimeFormat("en-GB", { ...options, timeZone });
  return (time) => writer.format(new Date(time));
};
const UNITS = Object.entries({ d: 86400, h: 3600, min: 60, s: 1 });

export const count = (value) => whole.format(value);
export const counted = (value, one, many = `${one}s`) => `${count(value)} ${value === 1 ? one : many}`;

/** Four digits, or as many more as it takes to show differences of `resolution`. */
export function number(value, resolution = Infinity) {
  if (value === null) return NOTHING;
  const size = Math.abs(value);
  const digits = Math.min(15, Math.max(4, Math.ceil(Math.log10(size / resolution)) + 1 || 0));
  const rounded = Number(value.toPrecision(digits));
  const text = size && (size < 1e-4 || size >= 1e9) ? rounded.toExponential() : String(rounded);
  return text.replace(/^-/, "−");
}

/** "mean ± σ", both to the place of σ's third digit. */
export function moments({ mean, var: variance }) {
  if (mean === null) return NOTHING;
  const sigma = Math.sqrt(variance);
  const decimals = Math.max(0, 2 - Math.floor(Math.log10(sigma)));
  const resolution = sigma || Math.min(1, 1e-5 * Math.abs(mean)); // for a constant: its units, but no float32 noise
  if (decimals > 6 || Math.abs(mean) + sigma >= 1e9) return `${number(mean, resolution)} ± ${number(sigma)}`;
  const sign = Number(mean.toFixed(decimals)) < 0 ? "−" : "";
  return `${sign}${Math.abs(mean).toFixed(decimals)} ± ${sigma.toFixed(decimals)}`;
}

/** Only none is 0%, and only all is 100%. */
export function share(value) {
  if (value === null) return NOTHING;
  if (value > 0 && value < 0.001) return "<0.1%";
  return value < 1 && value > 0.999 ? ">99.9%" : `${Number((100 * value).toFixed(1))}%`;
}

const fixed = (value) => (value < 1000 ? value.toFixed(2) : value.toExponential(1));
export const score = (value) => (value === null ? NOTHING : `${fixed(value)} σ`);
export const shift = (value) => (value === null ? NOTHING : `${value <= -0.005 ? "−" : "+"}${score(Math.abs(value))}`);
export const ratio = (value) => (value === null ? NOTHING : `${fixed(value)}×`);

export const clock = timeWriter({ timeStyle: "medium" });
export const day = timeWriter({ day: "numeric", month: "short" });
export const month = timeWriter({ month: "short", year: "numeric" });
const fullDate = timeWriter({ weekday: "short", day: "numeric", month: "short", year: "numeric" });
export const date = (time) => fullDate(time).replace(",", "");
export const zone = (time) => timeWriter({ hour: "numeric", timeZoneName: "short" })(time).replace(/^\d+ /, "");

/** The milliseconds by which the clocks are behind UTC at that time. */
export const zoneOffset = (time) => (timeZone ? 0 : new Date(time).getTimezoneOffset() * 60_000);

/** The time of day, with the date unless that is today. A report is read on another day, so it always has the date. */
export const moment = (time) =>
  !timeZone && date(time) === date(Date.now()) ? clock(time) : `${date(time)}, ${clock(time)}`;
export const span = ([from, to]) => `${moment(from)} – ${date(from) === date(to) ? clock(to) : moment(to)}`;

/** In its two largest units: "2 h 5 min". */
export function duration(seconds) {
  let rest = Math.max(0, Math.floor(seconds));
  const parts = UNITS.map(([unit, length]) => {
    const number = Math.floor(rest / length);
    rest -= number * length;
    return number && `${count(number)} ${unit}`;
  });
  const first = parts.findIndex(Boolean);
  return [parts[first], parts[first + 1]].filter(Boolean).join(" ") || "0 s";
}

export const elapsed = (from, to = Date.now()) => duration((new Date(to) - new Date(from)) / 1000);

export const channelName = ({ index, name }) => name ?? `channel ${index}`;
export const channelNames = (channel) => [channelName(channel), String(channel.index)];

/** How a version was made. */
export const operation = ({ kind, restored = null }) =>
  `${kind ?? NOTHING}${restored === null ? "" : ` to ${restored}`}`;

/** The names in at most `most` characters each. They keep the part that sets each apart from the one most like it. */
export function distinct(names, most) {
  const spelt = names.map((name) => [...name]);
  const shared = (a, b) => (a === b ? 0 : a.findIndex((character, at) => character !== b[at]));
  const short = spelt.map((name) => {
    if (name.length <= most) return name.join("");
    const differsAt = Math.max(0, ...spelt.map((other) => shared(name, other)));
    if (differsAt < most - 1) return `${name.slice(0, most - 1).join("")}…`;
    const start = differsAt - Math.floor(most / 3);
    if (start + most > name.length) return `…${name.slice(1 - most).join("")}`;
    return `…${name.slice(start, start + most - 2).join("")}…`;
  });
  const isUnique = (label) => short.indexOf(label) === short.lastIndexOf(label);
  return short.map((label, index) => (isUnique(label) ? label : `${index}: ${label}`));
}
