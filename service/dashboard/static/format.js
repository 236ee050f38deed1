// Numbers, times and names as people read them.

export const NOTHING = "–";

const whole = new Intl.NumberFormat("en");
const relative = new Intl.RelativeTimeFormat("en", { style: "narrow" });
const timeOfDay = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const UNITS = [["day", 86400], ["hour", 3600], ["minute", 60], ["second", 1]];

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

export const meanAndSigma = (mean, sigma) =>
  mean === null ? NOTHING : `${number(mean, sigma / 10 || Infinity)} ± ${number(sigma)}`;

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

export const channelName = ({ index, name }) => name ?? `channel ${index}`;
