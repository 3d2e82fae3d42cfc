/* quantab in the browser: <script src="https://COLLECTOR/quantab.js" data-key="WRITE_KEY"></script> */
(() => {
  "use strict";
  if (window.quantab) return;

  const BATCH_ROWS = 40; // A page may have 64 KiB in flight as it closes.
  const QUEUE_ROWS = 1000;
  const FLUSH_MS = 1000;
  const LONGEST_BACKOFF_MS = 30000;
  const CONFIG_FRESH_MS = 10000;
  const CONFIG_TIMEOUT_MS = 3000;
  const LANDING_MS = 10000;

  const script = document.currentScript;
  const options = script.dataset;
  const endpoint = (path) => new URL(`v1/${path}?key=${encodeURIComponent(options.key)}`, script.src);
  // A key that is tied to origins needs to see ours, whatever the page's referrer policy.
  const asPage = { credentials: "omit", referrerPolicy: "origin" };
  const warn = (message) => console.warn(`quantab: ${message}`);
  const warned = new Set();
  const warnOnce = (message) => warned.has(message) || (warned.add(message), warn(message));
  const text = (value) => (value == null ? undefined : String(value).trim() || undefined);
  const randomId = () =>
    Array.from(crypto.getRandomValues(new Uint8Array(16)), (n) => n.toString(16).padStart(2, "0")).join("");

  // Who and where

  // What programs print for nobody. Taken as an id, it would make one person of everyone not logged in.
  const NOBODY = new Set(
    `NULL|null|Null|None|none|NONE|nil|NaN|nan|NAN|N/A|n/a|#N/A|<NA>|-|\\N|undefined|(null)|<null>|<nil>|(none)|
    (not set)|[object Object]|anonymous|Anonymous|AnonymousUser|anonymousUser|guest|Guest|unknown|Unknown|
    false|False|00000000-0000-0000-0000-000000000000`.split(/\|\s*/),
  );

  // An id as the collector will store it, so that the same text is hashed everywhere: 1001.0 is 1001.
  function idOf(value) {
    const id = text(value);
    if (!id || NOBODY.has(id)) return undefined;
    const scientific = /^-?\d(?:[.,](\d+)[eE]\+?|[eE]\+)(\d{1,3})$/.exec(id);
    const zeroDecimals = /^-?(0|[1-9]\d*)[.,](00?|0{4,})$/.test(id);
    if (!scientific && !zeroDecimals && !Number.isInteger(value)) return id;
    const number = Number(id.replace(",", "."));
    const cutShort = scientific && (scientific[1] || "").length < scientific[2];
    if (Number.isSafeInteger(number) && !cutShort) return String(number);
    warn(`the id ${id} has lost digits, so it was left out: pass ids as text`);
  }

  function storedVisitor() {
    let id = randomId();
    try {
      id = localStorage.getItem("quantab_visitor") || id;
      localStorage.setItem("quantab_visitor", id);
    } catch {
      // With storage blocked, the id lasts for this page.
    }
    return id;
  }

  function deviceClass() {
    const agent = navigator.userAgent;
    const bigTouch = /iPad|Tablet|Android(?!.*Mobi)/.test(agent);
    if (bigTouch || (/Macintosh/.test(agent) && navigator.maxTouchPoints > 1)) return "tablet";
    return /Mobi/.test(agent) ? "mobile" : "desktop";
  }

  const ids = { anonymous_id: idOf(options.visitor) || storedVisitor(), user_id: idOf(options.user) };
  const device = deviceClass();
  const currentPage = () => (options.page || location.pathname).slice(0, 200);
  const landingPage = currentPage();

  // Delivery

  let queue = [];
  let timer;
  let backoff = FLUSH_MS;
  let lastStamp = 0;

  // Strictly rising, so that the last revision of a value is the one that stands.
  function stamp() {
    lastStamp = Math.max(Date.now(), lastStamp + 1);
    return new Date(lastStamp).toISOString();
  }

  function enqueue(kind, row) {
    if (queue.length >= QUEUE_ROWS) return warn("the queue is full, so a row was dropped");
    queue.push({ kind, row });
    if (document.visibilityState === "hidden") queueMicrotask(flush);
    else timer ??= setTimeout(flush, FLUSH_MS);
  }

  async function post(batch) {
    const rows = (kind) => batch.filter((item) => item.kind === kind).map((item) => item.row);
    const body = JSON.stringify({ sent_at: Date.now(), exposures: rows("exposures"), events: rows("events") });
    if (!("keepalive" in Request.prototype) && navigator.sendBeacon(endpoint("events"), body)) return;
    try {
      const response = await fetch(endpoint("events"), { ...asPage, method: "POST", body, keepalive: true });
      if (response.status === 408 || response.status === 429 || response.status >= 500) throw response;
      backoff = FLUSH_MS;
      const answer = await response.json().catch(() => ({ message: `status ${response.status}` }));
      if (!response.ok || answer.rejected) warn(answer.message || JSON.stringify(answer.errors));
      for (const name of answer.ignored_columns || [])
        warnOnce(`the dimension ${name} is not kept: list it under dimensions in the [store] table of your config`);
      for (const note of answer.notes || []) warnOnce(note);
    } catch {
      queue = batch.concat(queue).slice(0, QUEUE_ROWS);
      timer ??= setTimeout(flush, backoff);
      backoff = Math.min(2 * backoff, LONGEST_BACKOFF_MS);
    }
  }

  function flush() {
    clearTimeout(timer);
    timer = undefined;
    const posts = [];
    while (queue.length) posts.push(post(queue.splice(0, BATCH_ROWS)));
    return Promise.all(posts);
  }

  document.addEventListener("visibilitychange", () => document.visibilityState === "hidden" && flush());
  addEventListener("pagehide", flush);

  // Events

  // The user is part of an event's identity, so a revision keeps the ids of the first report.
  const firstIds = new Map();
  const pageMeasurements = new Map();

  function record(metric, value, fields) {
    const row = { page: currentPage(), device, ...fields, metric, value, timestamp: stamp() };
    if (row.event_id == null) return enqueue("events", { ...row, ...ids, event_id: randomId() });
    const identity = `${metric} ${row.event_id}`;
    if (!firstIds.has(identity)) firstIds.set(identity, { ...ids });
    enqueue("events", { ...row, ...firstIds.get(identity) });
  }

  function measurePage(metric, value, eventId, page) {
    const send = () => record(metric, value, { event_id: eventId, page });
    pageMeasurements.set(`${metric} ${eventId}`, send);
    send();
  }

  function vitals({ name, value, id, navigationType }) {
    const sameDocument = navigationType === "soft-navigation" || navigationType === "back-forward-cache";
    measurePage(name.toLowerCase(), value, id, sameDocument ? currentPage() : landingPage);
  }

  let loadedAt = Infinity;

  function measureLoad() {
    loadedAt = performance.now();
    const [entry] = performance.getEntriesByType("navigation");
    if (!entry) return;
    // A prerendered page has kept the user waiting only since it was shown.
    const waited = Math.max(entry.loadEventStart - (entry.activationStart || 0), 0);
    measurePage("page_load", waited, randomId(), landingPage);
  }

  // A prerendered page may never be seen, so it logs nothing until then.
  const shown = new Promise((resolve) =>
    document.prerendering ? document.addEventListener("prerenderingchange", resolve) : resolve(),
  );
  const afterLoad = () => shown.then(() => setTimeout(measureLoad));
  if (document.readyState === "complete") afterLoad();
  else addEventListener("load", afterLoad);

  // Assignment: GrowthBook's hash version 2

  function fnv1a(input) {
    let state = 0x811c9dc5;
    for (let i = 0; i < input.length; i++) state = Math.imul(state ^ input.charCodeAt(i), 0x01000193);
    return state >>> 0;
  }

  function choose({ key, variants, weights, coverage }, unit) {
    const point = (fnv1a(String(fnv1a(key + unit))) % 10000) / 10000;
    let start = 0;
    for (const [index, weight] of weights.entries()) {
      if (start <= point && point < start + coverage * weight) return variants[index];
      start += weight;
    }
  }

  let lastConfig = { experiments: [], controls: {} };
  let config;
  let configAt = -Infinity;

  async function fetchConfig() {
    try {
      const signal = AbortSignal.timeout?.(CONFIG_TIMEOUT_MS);
      const response = await fetch(endpoint("config"), { ...asPage, signal });
      const answer = await response.json();
      if (!response.ok) throw new Error(answer.message);
      lastConfig = answer;
    } catch (error) {
      warn(`cannot read the experiments: ${error.message}`);
    }
    return lastConfig;
  }

  function freshConfig() {
    if (Math.abs(Date.now() - configAt) > CONFIG_FRESH_MS) [config, configAt] = [fetchConfig(), Date.now()];
    return config;
  }

  const exposed = new Set();

  function logExposure(row, timestamp, phase) {
    const mark = JSON.stringify([row, phase]);
    if (exposed.has(mark)) return;
    exposed.add(mark);
    shown.then(() => {
      enqueue("exposures", { ...row, timestamp });
      // Events count from the exposure on. What this page has already reported goes again with a later
      // time, unless the page was loaded so long ago that the variant played no part in it.
      if (performance.now() < loadedAt + LANDING_MS) pageMeasurements.forEach((send) => send());
    });
  }

  async function assign(experiment, fallback = "control") {
    // Taken before the wait, so that what the page tracks in the meantime counts.
    const timestamp = stamp();
    const { experiments, controls } = await freshConfig();
    const split = experiments.find((entry) => entry.key === String(experiment));
    if (!split) return new Map(Object.entries(controls)).get(String(experiment)) ?? fallback;
    if (!ids[split.id]) {
      warn(`${experiment} randomizes user_id: call quantab.identify first, or create it with --id anonymous_id`);
      return split.variants[0];
    }
    const variant = choose(split, ids[split.id]);
    if (variant === undefined) return split.variants[0];
    logExposure({ experiment, variant, ...ids }, timestamp, split.phase);
    return variant;
  }

  window.quantab = {
    visitorId: ids.anonymous_id,
    identify: (user) => void (ids.user_id = idOf(user)),
    assign,
    expose: (experiment, variant) => logExposure({ experiment, variant, ...ids }, stamp()),
    track: record,
    vitals,
    flush,
  };
})();
