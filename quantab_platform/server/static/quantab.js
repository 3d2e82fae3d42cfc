/* quantab in the browser: <script src="https://COLLECTOR/quantab.js" data-key="WRITE_KEY"></script> */
(() => {
  "use strict";
  if (window.quantab) return;

  const BATCH_CHARACTERS = 16000; // Four fit in the 64 KiB that a page may have in flight as it closes.
  const QUEUE_ROWS = 2000;
  const FLUSH_MS = 1000;
  const LONGEST_BACKOFF_MS = 30000;
  const CONFIG_FRESH_MS = 10000;
  const CONFIG_POLL_MS = 20000;
  const CONFIG_TRUSTED_MS = 30000; // The longest that a stop takes to arrive.
  const CONFIG_KEPT_MS = 7 * 86400000;
  const CONFIG_TIMEOUT_MS = 3000;
  const LANDING_MS = 10000;
  const VISIT_MS = 30 * 60000;

  const script = document.currentScript;
  const options = script.dataset;
  const endpoint = (path) => new URL(`v1/${path}?key=${encodeURIComponent(options.key)}`, script.src);
  // A key that is tied to origins needs to see ours, whatever the page's referrer policy.
  const asPage = { credentials: "omit", referrerPolicy: "origin" };
  const warn = (message) => console.warn(`quantab: ${message}`);
  const warned = new Set();
  const warnOnce = (message) => warned.has(message) || (warned.add(message), warn(message));
  const text = (value) => (value == null ? undefined : String(value).trim() || undefined);
  const age = (time) => Math.abs(Date.now() - time);
  const isHidden = () => document.visibilityState === "hidden";
  const randomId = (bytes) =>
    Array.from(crypto.getRandomValues(new Uint8Array(bytes)), (n) => n.toString(16).padStart(2, "0")).join("");

  let lastStamp = 0;
  // Strictly rising, so that the last revision of a value is the one that stands.
  const stamp = () => (lastStamp = Math.max(Date.now(), lastStamp + 1));

  // Storage

  let consent; // Undefined until the visitor has answered.
  const slot = (name) => `quantab_${name}_${options.key}`;

  // Storage may be blocked, full or spoiled. What it would have kept then lasts for this page.
  function attempt(action) {
    try {
      return action();
    } catch {}
  }

  const load = (name, area = "localStorage") => (consent ? attempt(() => JSON.parse(window[area][name])) : null);
  const save = (name, value, area = "localStorage") =>
    consent && attempt(() => (value ? window[area].setItem(name, JSON.stringify(value)) : delete window[area][name]));
  const savedNames = (start, area = "localStorage") =>
    attempt(() => Object.keys(window[area]).filter((name) => name.startsWith(start))) ?? [];

  // Who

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
    const id = attempt(() => localStorage.getItem("quantab_visitor")) || randomId(16);
    attempt(() => localStorage.setItem("quantab_visitor", id));
    return id;
  }

  const ids = { anonymous_id: undefined, user_id: idOf(options.user) };

  // Where

  // An iPad calls itself a Mac, and most browsers name others, so the first match stands.
  const agent = navigator.userAgent.replace("Macintosh", navigator.maxTouchPoints > 1 ? "iPad" : "Macintosh");
  const firstMatch = (patterns) => Object.keys(patterns).find((name) => patterns[name].test(agent)) ?? "other";
  const everywhere = {
    device: firstMatch({ tablet: /iPad|Tablet|Android(?!.*Mobi)/, mobile: /Mobi/, desktop: /^/ }),
    browser: firstMatch({
      Edge: /Edg(e|A|iOS)?\//,
      Opera: /OP[RT]\/|Opera/,
      "Samsung Internet": /SamsungBrowser/,
      Firefox: /Firefox|FxiOS/,
      Chrome: /Chrom(e|ium)|CriOS/,
      Safari: /Version\/.*Safari/,
    }),
    os: firstMatch({
      iOS: /iPhone|iPad/,
      Android: /Android/,
      Windows: /Windows/,
      macOS: /Macintosh/,
      ChromeOS: /CrOS/,
      Linux: /Linux/,
    }),
    // Read once: it is estimated from recent requests, which a variant can slow down.
    connection: navigator.connection?.effectiveType,
    ...Object.fromEntries(new URLSearchParams(options.dimensions)),
  };

  const navigationEntry = () => performance.getEntriesByType("navigation")[0];
  // A router may have changed the address before this script ran.
  const landingUrl = navigationEntry()?.name ?? location.href;
  let restoredUrl;
  addEventListener("pageshow", (event) => event.persisted && (restoredUrl = location.href), true);

  // By whole address, for routers that use the query or the hash, and by path for the address's variations.
  const routes = new Map();
  const pathOf = (url) => new URL(url, location.href).pathname;
  const routeOf = (url) => routes.get(url) ?? routes.get(pathOf(url));
  const dimensionsAt = (url) => ({ page: (options.page || pathOf(url)).slice(0, 200), ...everywhere, ...routeOf(url) });
  const defined = (fields) => Object.fromEntries(Object.entries(fields ?? {}).filter(([, is]) => is !== undefined));

  function route(name, dimensions) {
    const fields = defined({ page: text(name), ...dimensions });
    routes.set(location.href, fields).set(location.pathname, fields);
    // A router may name a page only after its first measurements.
    for (const { url, isNamed, send } of measurements.values()) if (!isNamed && routeOf(url)) send();
  }

  // Delivery

  // Each row that the collector has not confirmed, with the request that carries it if there is one.
  const queue = new Map();
  const outbox = `${slot("rows")}_${randomId(6)}`;
  let timer;
  let backoff = FLUSH_MS;

  // A revision takes the place of the row with its identity.
  function enqueue(kind, fields, identity = Symbol()) {
    if (consent === false) return;
    const isFull = kind === "events" && queue.size >= QUEUE_ROWS && !queue.has(identity);
    if (isFull) return warnOnce("the queue is full, so events were dropped");
    const row = attempt(() => JSON.parse(JSON.stringify(fields)));
    if (!row) return warn("a row was dropped, because it cannot be written as JSON");
    queue.set(identity, { kind, row });
    flushSoon();
  }

  function flushSoon() {
    if (isHidden()) queueMicrotask(flush);
    else timer ??= setTimeout(flush, FLUSH_MS);
  }

  // What a closing page cannot send, the visitor's next page does.
  const saveQueue = () => save(outbox, queue.size && Array.from(queue.values(), ({ kind, row }) => [kind, row]));

  function takeOverQueues() {
    for (const name of savedNames(slot("rows"))) {
      attempt(() => load(name).forEach(([kind, row]) => enqueue(kind, row)));
      save(name, null);
    }
  }

  // An event as it differs from the one before it, which is a fraction of its size. A value is never inherited.
  function changes(row, previous) {
    const differs = Object.keys({ ...previous, ...row }).filter((name) => row[name] !== previous[name]);
    return { ...Object.fromEntries(differs.map((name) => [name, row[name] ?? null])), value: row.value };
  }

  // Takes one request's worth from the front of `waiting`.
  function nextBatch(waiting) {
    const rows = { exposures: [], events: [] };
    let [count, size, previous] = [0, 0, {}];
    for (const [, { kind, row }] of waiting) {
      const sent = kind === "events" ? changes(row, previous) : row;
      size += JSON.stringify(sent).length + 1;
      if (count && size > BATCH_CHARACTERS) break;
      count++;
      rows[kind].push(sent);
      if (kind === "events") previous = row;
    }
    return [waiting.splice(0, count), JSON.stringify({ sent_at: Date.now(), inherit: true, ...rows })];
  }

  // Resolves to whether the collector has had its last word on these rows.
  async function post(body) {
    if (!("keepalive" in Request.prototype) && navigator.sendBeacon(endpoint("events"), body)) return true;
    const send = (keepalive) => fetch(endpoint("events"), { ...asPage, method: "POST", body, keepalive });
    // The browser refuses a request past its 64 KiB, which the page's other scripts share.
    const response = await send(true).catch(() => consent && send(false).catch(() => {}));
    if (!response || response.status === 408 || response.status === 429 || response.status >= 500) return false;
    const answer = await response.json().catch(() => ({ message: `status ${response.status}` }));
    if (!response.ok || answer.rejected) warn(answer.message || JSON.stringify(answer.errors));
    for (const name of answer.ignored_columns || [])
      warnOnce(`the dimension ${name} is not kept: list it under dimensions in the [store] table of your config`);
    for (const note of answer.notes || []) warnOnce(note);
    return true;
  }

  async function deliver(batch, body) {
    const isSettled = await post(body);
    for (const [identity, item] of batch) {
      item.request = undefined;
      if (isSettled && queue.get(identity) === item) queue.delete(identity);
    }
    if (isSettled) {
      backoff = FLUSH_MS;
      saveQueue();
    } else if (timer === undefined) {
      timer = setTimeout(flush, backoff);
      backoff = Math.min(2 * backoff, LONGEST_BACKOFF_MS);
    }
  }

  function flush() {
    clearTimeout(timer);
    timer = undefined;
    // Exposures go first, since no event counts without one.
    const waiting = (consent ? ["exposures", "events"] : []).flatMap((kind) =>
      [...queue].filter(([, item]) => item.kind === kind && !item.request),
    );
    if (waiting.length) saveQueue();
    while (waiting.length) {
      const [batch, body] = nextBatch(waiting);
      const request = deliver(batch, body);
      for (const [, item] of batch) item.request = request;
    }
    return Promise.all(new Set(Array.from(queue.values(), (item) => item.request)));
  }

  // Events

  // The user is part of an event's identity, so a revision keeps the user of the first report.
  const firstUsers = new Map();

  function record(metric, value, fields, url = location.href, timestamp = stamp()) {
    if (isTrying) return;
    const row = { ...dimensionsAt(url), ...defined(fields), metric, value, timestamp, ...ids };
    if (row.event_id == null) return enqueue("events", { ...row, event_id: randomId(6) });
    const identity = `${metric} ${row.event_id}`;
    if (!firstUsers.has(identity)) firstUsers.set(identity, ids.user_id);
    enqueue("events", { ...row, user_id: firstUsers.get(identity) }, identity);
  }

  // An event such as a sign-up leaves its value out. One that is given but undefined is lost, so it goes as null.
  function track(metric, value, dimensions) {
    if (value?.constructor === Object) record(metric, value.value, value);
    else record(metric, arguments.length > 1 ? (value ?? null) : undefined, dimensions);
  }

  // The page's vitals and its page_load, each with the means to send it again.
  const measurements = new Map();
  let agreed = { at: 0 };

  // `endedAt` is when the wait that it measures was over, on the page's clock.
  function measure(metric, value, fields, url, endedAt) {
    if (consent === false) return;
    const measurement = {
      url,
      send() {
        measurement.isNamed = Boolean(routeOf(url));
        // No variant had a part in what ended before consent, so that is dated before any exposure.
        record(metric, value, fields, url, endedAt < agreed.at ? agreed.stamp : stamp());
      },
    };
    measurements.set(`${metric} ${fields.event_id}`, measurement);
    measurement.send();
  }

  function vitals({ name, value, id, navigationType, navigationURL, navigationStartTime = 0 }, dimensions) {
    // A route's vitals are reported once the next route has begun, so the present address is not theirs.
    const urls = { "soft-navigation": navigationURL ?? location.href, "back-forward-cache": restoredUrl };
    // The visitor waited for no first byte, and the 0 that is reported would pull every percentile down.
    if (name === "TTFB" && (navigationType in urls || navigationType === "prerender")) return;
    const url = navigationType in urls ? (urls[navigationType] ?? location.href) : landingUrl;
    const endedAt = name === "INP" || name === "CLS" ? performance.now() : navigationStartTime + value;
    measure(name.toLowerCase(), value, { ...dimensions, event_id: id }, url, endedAt);
  }

  let loadedAt = Infinity;

  function measureLoad() {
    loadedAt = performance.now();
    const entry = navigationEntry();
    if (!entry) return;
    // A prerendered page has kept the user waiting only since it was shown.
    const waited = Math.max(entry.loadEventStart - (entry.activationStart || 0), 0);
    measure("page_load", waited, { event_id: randomId(6) }, landingUrl, entry.loadEventStart);
  }

  // A prerendered page may never be seen, so it logs nothing until then.
  const whenShown = (log) => (document.prerendering ? document.addEventListener("prerenderingchange", log) : log());
  const afterLoad = () => whenShown(() => setTimeout(measureLoad));
  if (document.readyState === "complete") afterLoad();
  else addEventListener("load", afterLoad);

  // The config

  // The last config, and the times of the last answer, of the last request's end, and of the last `assign`.
  const NOTHING_KNOWN = { answeredAt: 0, askedAt: 0, usedAt: 0 };
  let known = NOTHING_KNOWN;
  let asking;
  const isConfig = (answer) => Array.isArray(answer?.experiments) && answer.controls;

  // An earlier page, or another tab, may have had a later answer.
  function latest() {
    const saved = load(slot("config"));
    if (isConfig(saved?.config) && age(saved.answeredAt) < Math.min(age(known.answeredAt), CONFIG_KEPT_MS))
      known = { ...NOTHING_KNOWN, ...saved };
    return known;
  }

  async function fetchConfig() {
    let news;
    try {
      const signal = AbortSignal.timeout?.(CONFIG_TIMEOUT_MS);
      const response = await fetch(endpoint("config"), { ...asPage, signal, cache: "no-store" });
      // No stop could reach a page whose key is refused, so it forgets the config.
      if (response.status === 401 || response.status === 403) news = { config: undefined, answeredAt: Date.now() };
      const answer = await response.json();
      if (!isConfig(answer)) throw new Error(answer.message);
      news = { config: answer, answeredAt: Date.now() };
    } catch (error) {
      warn(`cannot read the experiments: ${error.message}`);
    }
    known = { ...latest(), ...news, askedAt: Date.now() };
    save(slot("config"), known.config && known);
    asking = undefined;
  }

  const refresh = (oldest) => consent && age(latest().askedAt) > oldest && (asking ??= fetchConfig());
  // Keeps the config young enough for the visit's next page, or route, to use without waiting.
  const keepFresh = () => !isHidden() && age(latest().usedAt) < VISIT_MS && refresh(CONFIG_POLL_MS);

  async function currentConfig() {
    known = { ...latest(), usedAt: Date.now() };
    const request = refresh(CONFIG_FRESH_MS);
    if (!known.config || age(known.askedAt) > CONFIG_TRUSTED_MS) await request;
    return (consent && known.config) || { experiments: [], controls: {} };
  }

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

  const exposed = new Set();

  function logExposure(row, timestamp, phase) {
    const mark = JSON.stringify([row, phase]);
    if (isTrying || exposed.has(mark)) return;
    exposed.add(mark);
    whenShown(() => {
      enqueue("exposures", { ...row, timestamp });
      // Events count from the exposure on. What the landing page has already reported goes again with a later
      // time, unless it was loaded so long ago that the variant played no part in it.
      if (performance.now() > loadedAt + LANDING_MS) return;
      for (const { url, send } of measurements.values()) if (url === landingUrl) send();
    });
  }

  async function assign(experiment, fallback = "control") {
    // Taken before the wait, so that what the page tracks in the meantime counts.
    const [key, timestamp] = [String(experiment), stamp()];
    const { experiments, controls } = await currentConfig();
    const split = experiments.find((entry) => entry.key === key);
    if (forced.has(key)) {
      // Anyone can write a link, so it gives the page no text but a variant's name or a plain word.
      const variant = forced.get(key);
      if (split ? split.variants.includes(variant) : /^[\p{L}\p{N}_][\p{L}\p{N}_.-]*$/u.test(variant)) return variant;
      warnOnce(`${variant} is not a variant of ${key}, so it was not forced`);
    }
    if (!split) return new Map(Object.entries(controls)).get(key) ?? fallback;
    if (!ids[split.id]) {
      warn(`${experiment} randomizes user_id: call quantab.identify first, or create it with --id anonymous_id`);
      return split.variants[0];
    }
    const variant = choose(split, ids[split.id]);
    if (variant === undefined) return split.variants[0];
    logExposure({ experiment, variant, ...ids }, timestamp, split.phase);
    return variant;
  }

  // Trying a variant: ?quantab_force=KEY:VARIANT holds for the tab, until an empty ?quantab_force=

  const linked = [landingUrl, location.href].flatMap((url) => new URL(url).searchParams.getAll("quantab_force"));
  let forced;
  // Events are held back too: an earlier exposure would count them for the visitor's own variant.
  let isTrying;

  function readForced() {
    const earlier = linked.includes("") ? [] : load(slot("forced"), "sessionStorage");
    const pairs = linked.filter(Boolean).map((pair) => /^(.*?):?([^:]*)$/s.exec(pair).slice(1));
    forced = attempt(() => new Map([...earlier, ...pairs])) ?? new Map(pairs);
    isTrying = forced.size > 0;
    save(slot("forced"), isTrying && [...forced], "sessionStorage");
    if (isTrying) warnOnce("a variant is forced, so this tab is not counted: to end that, open ?quantab_force=");
  }

  // Consent

  // A withdrawal erases this mark, which tells other tabs, and pages in the back-forward cache.
  let isMarked = false;
  const followWithdrawal = () => consent && isMarked && !load(slot("consent")) && forget();

  function begin() {
    consent = true;
    if (options.consent !== undefined) save(slot("consent"), true);
    isMarked = options.consent !== undefined && load(slot("consent"));
    ids.anonymous_id = idOf(options.visitor) || storedVisitor();
    readForced();
    if (isTrying) queue.clear();
    for (const { row } of queue.values()) row.anonymous_id = ids.anonymous_id;
    takeOverQueues();
    flushSoon();
    keepFresh();
  }

  function forget() {
    consent = false;
    ids.anonymous_id = undefined;
    known = NOTHING_KNOWN;
    for (const held of [queue, measurements, firstUsers, exposed]) held.clear();
    for (const area of ["localStorage", "sessionStorage"])
      for (const name of savedNames("quantab_", area)) delete window[area][name];
  }

  function setConsent(isGiven) {
    if (typeof isGiven !== "boolean") return warn("consent takes true or false");
    if (!isGiven) return forget();
    if (consent) return;
    exposed.clear();
    agreed = { at: performance.now(), stamp: stamp() };
    begin();
  }

  if (options.consent === undefined || options.consent === "granted") begin();
  else readForced();
  for (const type of ["storage", "visibilitychange", "pageshow"]) addEventListener(type, followWithdrawal, true);
  document.addEventListener("visibilitychange", () => (isHidden() ? flush() : keepFresh()));
  addEventListener("pagehide", flush);
  setInterval(keepFresh, (CONFIG_TRUSTED_MS - CONFIG_POLL_MS) / 2);

  window.quantab = {
    get visitorId() {
      return ids.anonymous_id;
    },
    identify: (user) => void (ids.user_id = idOf(user)),
    assign,
    expose: (experiment, variant) => logExposure({ experiment, variant, ...ids }, stamp()),
    track,
    vitals,
    route,
    consent: setConsent,
    flush,
  };
})();
