// What is shown lives in the URL's fragment, so that every view can be linked to: #/layers/NAME?window=60&channel=3

export const WINDOWS = new Map([
  [60, "1m"],
  [300, "5m"],
  [900, "15m"],
  [3600, "1h"],
  [21600, "6h"],
  [86400, "24h"],
  [604800, "7d"],
  [2592000, "30d"],
]);
const DEFAULT_WINDOW = 300;
const TEXTS = ["source", "pin", "model", "status", "q", "key", "from", "to", "prefix", "of", "after", "more"];
const NUMBERS = ["channel", "before", "until", "at"]; // the last two are times, in seconds since 1970

const parts = () => location.hash.match(/^#?\/?([^/?]*)\/?([^/?]*)\/?([^?]*)\??(.*)$/).slice(1);

/** `page` is the address without the name, such as "layers/versions". What is not given is null. */
export function currentRoute() {
  const [noun, name, part, query] = parts();
  const parameters = new URLSearchParams(query);
  const whole = (key) => (/^\d{1,11}$/.test(parameters.get(key)) ? Number(parameters.get(key)) : null);
  return {
    page: [noun, part].filter(Boolean).join("/"),
    name: name || null,
    window: WINDOWS.has(whole("window")) ? whole("window") : DEFAULT_WINDOW,
    ...Object.fromEntries(TEXTS.map((key) => [key, parameters.get(key) || null])),
    ...Object.fromEntries(NUMBERS.map((key) => [key, whole(key)])),
  };
}

/** The parameters of the address that mean nothing, such as "window=77". */
export function ignoredParameters() {
  const route = currentRoute();
  const given = [...new URLSearchParams(parts().at(-1))];
  return given.filter(([key, value]) => value && String(route[key]) !== value).map((pair) => pair.join("="));
}

/** The time window goes along from page to page. */
export function link({ page = "", name = null, window = currentRoute().window, ...rest }) {
  const [noun, part] = page.split("/");
  const given = Object.entries({ window: window === DEFAULT_WINDOW ? null : window, ...rest });
  const query = new URLSearchParams(given.filter(([, value]) => (value ?? "") !== "")).toString();
  return `#/${[noun, name, part].filter(Boolean).join("/")}${query && `?${query}`}`;
}

/** The present view, with some changes. */
export const linkHere = (changes) => link({ ...currentRoute(), ...changes });

/** How many rows a listing shows. Each "Show more" adds its noun to the address, so that a link and Back keep them. */
export const rowsShown = (noun, pageSize) =>
  pageSize * (1 + (currentRoute().more ?? "").split(",").filter((each) => each === noun).length);

/** Change the address without a step in the history. With `isNews`, the page does not show that yet. */
export function amend(changes, isNews = false) {
  history.replaceState(history.state, "", linkHere(changes));
  dispatchEvent(new CustomEvent("amended", { detail: isNews }));
}
