// Numbers, times and names as people read them.

export const NOTHING = "–";

const whole = new Intl.NumberFormat("en");
const relative = new Intl.RelativeTimeFormat("en", { style: "narrow" });
const timeOfDay = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const UNITS = [
  ["day", 86400],
  ["hour", 3600],
  ["minute", 60],
  ["second", 1],
];

export const count = (value) => whole.format(value);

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
  if (decimals > 6 || Math.abs(mean) + sigma >= 1e9) return `${number(mean, sigma || Infinity)} ± ${number(sigma)}`;
  return `${mean.toFixed(decimals).replace("-", "−")} ± ${sigma.toFixed(decimals)}`;
}

const fixed = (value) => (value < 1000 ? value.toFixed(2) : value.toExponential(1));
export const score = (value) => (value === null ? NOTHING : `${fixed(value)} σ`);
export const shift = (value) => (value === null ? NOTHING : `${value < 0 ? "−" : "+"}${score(Math.abs(value))}`);
export const ratio = (value) => (value === null ? NOTHING : `${fixed(value)}×`);

export const clock = (time) => timeOfDay.format(new Date(time));

export function ago(time) {
  const seconds = (Date.now() - new Date(time)) / 1000;
  if (seconds < 2) return "just now";
  const [unit, length] = UNITS.find(([, length]) => seconds >= length);
  return relative.format(-Math.floor(seconds / length), unit);
}

/** A shift that fills the whole window began at its start or at any time before. */
export const fillsWindow = (since, window) => Date.now() - new Date(since) > 0.97 * window * 1000;

export const channelName = ({ index, name }) => name ?? `channel ${index}`;
