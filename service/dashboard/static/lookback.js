// A change that fills the window began before it. Longer windows are then asked, behind the page's back.

const LONGER_WINDOWS = [3600, 86400, 2592000];
const KEPT_MS = 60_000; // a long window is costly, and what it says about the start does not change

/** Makes a function that gives the explanation which reaches back farthest, as far as that is known yet. */
export function lookback(onFound) {
  let known = null;

  async function search(attempt, read, query, { since }) {
    try {
      for (const window of LONGER_WINDOWS.filter((window) => window > query.window)) {
        const { explanation } = await read("/history", { ...query, window });
        const isSame = explanation.since && !(explanation.until && Date.parse(explanation.until) <= Date.parse(since));
        if (!isSame || known !== attempt) break;
        attempt.found = { ...explanation, first_recorded: window === LONGER_WINDOWS.at(-1) };
        if (!explanation.maybe_earlier) break;
      }
    } catch (error) {
      attempt.failure = error.message; // the page goes on saying "or earlier", and why
    }
    attempt.at = Date.now(); // or a slow search would be due again as it ends
    if (known === attempt) onFound();
  }

  return function farthest(read, query, explanation) {
    if (!explanation.maybe_earlier) {
      known = null;
      return explanation;
    }
    const { reasons, until, statistics, baseline } = explanation;
    const subject = JSON.stringify([{ ...query, min_version: null }, reasons, Boolean(until), baseline?.mean]);
    if (known?.subject !== subject || Date.now() - known.at > KEPT_MS) {
      known = { subject, at: Date.now(), found: known?.subject === subject ? known.found : null };
      search(known, read, query, explanation);
    }
    if (!known.found) return { ...explanation, failure: known.failure };
    // If the window held all of the change, its own numbers are the fresher ones.
    const isOlder = Date.parse(known.found.since) < Date.parse(explanation.since) - 1000;
    const sameStory = !isOlder && known.found.reasons.join() === reasons.join();
    const { maybe_earlier, first_recorded } = known.found;
    const best = sameStory ? { ...explanation, maybe_earlier, first_recorded } : { ...known.found, statistics };
    return { ...best, failure: known.failure };
  };
}
