// Numbers, times and names as people read them.

export const NOTHING = "–";

const whole = new Intl.NumberFormat("en");
const relative = new Intl.RelativeTimeFormat("en", { style: "narrow" });
const timeOfDay = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const dayOfYear = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short" });
const UNITS = [
  ["day", 86400],
  ["hour", 3600],
  ["minute", 60],
  ["second", 1],
];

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

/** Both to the place of σ's third digit. */
export function meanAndSigma(mean, sigma) {
  if (mean === null) return NOTHING;
  const decimals = Math.max(0, 2 - Math.floor(Math.log10(sigma)));
  const resolution = sigma || Math.min(1, 1e-5 * Math.abs(mean)); // for a constant: its units, but no float32 noise
  if (decimals > 6 || Math.abs(mean) + sigma >= 1e9) return `${number(mean, resolution)} ± ${number(sigma)}`;
  return `${mean
    .toFixed(decimals)
    .replace(/^-(?=[0.]*$)/, "")
    .replace("-", "−")} ± ${sigma.toFixed(decimals)}`;
}

export const moments = ({ mean, var: variance }) => meanAndSigma(mean, Math.sqrt(variance));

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

export const clock = (time) => timeOfDay.format(new Date(time));
export const day = (time) => dayOfYear.format(new Date(time));

/** The time of day, with the date unless that is today. */
export const moment = (time) => (day(time) === day(Date.now()) ? clock(time) : `${day(time)}, ${clock(time)}`);
export const span = ([from, to]) => `${moment(from)} – ${day(from) === day(to) ? clock(to) : moment(to)}`;

export function ago(time) {
  const seconds = (Date.now() - new Date(time)) / 1000;
  if (seconds < 2) return "just now";
  const [unit, length] = UNITS.find(([, length]) => seconds >= length);
  return relative.format(-Math.floor(seconds / length), unit);
}

export const channelName = ({ index, name }) => name ?? `channel ${index}`;

/** Who made a version, and how. */
export const origin = ({ kind, by }) => `${kind ?? "unknown kind"}${by ? `, by ${by}` : ""}`;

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
