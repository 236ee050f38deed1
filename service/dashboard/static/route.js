// What is shown lives in the URL's fragment, so that every view can be linked to: #/layers/NAME?window=60&channel=3

export const WINDOWS = new Map([
  [60, "1m"],
  [300, "5m"],
  [900, "15m"],
  [3600, "1h"],
  [21600, "6h"],
  [86400, "24h"],
]);
const DEFAULT_WINDOW = 300;

export function currentRoute() {
  const [path, query] = location.hash.split("?");
  const parameters = new URLSearchParams(query);
  const seconds = Number(parameters.get("window"));
  return {
    layer: path.match(/^#\/layers\/(.+)$/)?.[1] ?? null,
    window: WINDOWS.has(seconds) ? seconds : DEFAULT_WINDOW,
    channel: /^\d+$/.test(parameters.get("channel")) ? Number(parameters.get("channel")) : null,
  };
}

export function link({ layer = null, window, channel = null }) {
  const query = [window !== DEFAULT_WINDOW && `window=${window}`, channel !== null && `channel=${channel}`];
  const given = query.filter(Boolean).join("&");
  return `#/${layer ? `layers/${layer}` : ""}${given && `?${given}`}`;
}
