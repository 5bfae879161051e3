// The dashboard's script. Whatever the server or a user says is written only as text.

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;
const ANSWER_TIMEOUT_MS = 300000;
const ANSWER_TOKENS = 128;
const HISTORY = 60; // in polls
const SMOOTHING = 5; // the same
const JOBS_EVERY = 3; // the same, as listing them reads each one's file
const MAX_JOBS = 20;
const SVG = "http://www.w3.org/2000/svg";

const $ = (selector) => document.querySelector(selector);

// Words and numbers.

const number = (value, digits = 0) => value.toLocaleString("en-US", { maximumFractionDigits: digits });
const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
const rounded = (value) => number(value, value < 1 ? 2 : value < 100 ? 1 : 0);
const clock = (seconds) => new Date(1000 * seconds).toLocaleTimeString();
const listed = (...parts) => parts.filter(Boolean).join(" · ");
const words = (name) => name.replaceAll("_", " ");

function duration(ms) {
  if (ms === null) return "–";
  return ms < 10000 ? `${rounded(ms)} ms` : `${number(ms / 1000, 1)} s`;
}

// Elements.

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children); // strings become text nodes
  return made;
}

function withAttributes(made, attributes) {
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

const keyed = (key, made) => withAttributes(made, { "data-key": key });

function bar(...shares) {
  const parts = shares.map((share) => {
    const part = element("i", "");
    part.style.width = `${100 * Math.min(1, share || 0)}%`;
    return part;
  });
  return element("div", "bar", ...parts);
}

// Each row is {key, tone, cells}, and a cell is one child or a list of them.
function showTable(id, headings, rows) {
  const head = element("tr", "", ...headings.map((heading) => element("th", "", heading)));
  const cell = (content, i) => withAttributes(element("td", "", ...[content].flat()), { "data-label": headings[i] });
  const body = rows.map(({ key, tone, cells }) => keyed(key, element("tr", tone, ...cells.map(cell))));
  show(id, element("thead", "", head), element("tbody", "", ...body));
}

// Gives an element these children by changing only what differs, so that a selection and the focus stay.
function show(selector, ...children) {
  updateChildren($(selector), element("div", "", ...children));
}

function updateChildren(parent, wanted) {
  const kindOf = (node) => `${node.nodeName} ${node.dataset?.key}`;
  const unused = [...parent.childNodes];
  const nodes = [...wanted.childNodes].map((next) => {
    const index = unused.findIndex((old) => kindOf(old) === kindOf(next));
    return index < 0 ? next : update(unused.splice(index, 1)[0], next);
  });
  for (const old of unused) old.remove();
  nodes.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

function update(old, next) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== next.data) old.data = next.data;
    return old;
  }
  for (const name of new Set([...old.getAttributeNames(), ...next.getAttributeNames()])) {
    if (name === "style") old.style.cssText = next.style.cssText; // the security policy forbids the attribute
    else if (next.hasAttribute(name)) old.setAttribute(name, next.getAttribute(name));
    else old.removeAttribute(name);
  }
  updateChildren(old, next);
  return old;
}

// Unlike `disabled`, this leaves a button with the focus.
const setUsable = (selector, isUsable) => $(selector).setAttribute("aria-disabled", String(!isUsable));
const isUsable = (selector) => $(selector).getAttribute("aria-disabled") !== "true";

function onSubmit(selector, handle) {
  $(selector).addEventListener("submit", (event) => {
    event.preventDefault();
    handle();
  });
}

// The server.

let apiKey = ""; // kept in memory alone

// Throws an error in plain words, with a `status` if the server answered.
async function call(path, { body, key = apiKey, timeoutMs = TIMEOUT_MS } = {}) {
  const headers = { "Content-Type": "application/json" };
  // A header is bytes, and the server compares UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const request = body ? { method: "POST", body: JSON.stringify(body) } : { cache: "no-store" };
  let response;
  try {
    response = await fetch(path, { ...request, headers, signal: AbortSignal.timeout(timeoutMs) });
  } catch (error) {
    throw new Error(error.name === "TimeoutError" ? `no answer came in ${timeoutMs / 1000} s` : "there is no connection");
  }
  const answer = await response.json().catch(() => null);
  if (response.ok && answer) return answer;
  const message = answer?.error?.message ?? `the server answered with status ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}

// Polling.

let timer;
let latestPoll = 0; // only the latest poll may draw
let cluster = null; // the last status
let samples = []; // recent totals, oldest first, each with the time `at`

async function poll() {
  const thisPoll = ++latestPoll;
  clearTimeout(timer);
  const answer = await call("status").catch((error) => error);
  if (thisPoll !== latestPoll) return;
  if (answer.status === 401) return lock(); // and stop asking, as each refusal is a line in the log
  if (answer.status === 403) return showState("refused", "bad", `The cluster refuses this page: ${answer.message}.`);
  timer = setTimeout(poll, POLL_MS);
  $("main").classList.toggle("stale", answer instanceof Error);
  if (answer instanceof Error) {
    const since = samples.length ? ` The figures are from ${clock(samples.at(-1).at / 1000)}.` : "";
    return showState("unreachable", "bad", `The cluster is unreachable: ${answer.message}. Still trying.${since}`);
  }
  const isFirst = $("main").hidden;
  draw(answer);
  call("requests").then(drawRequests, () => {}); // the next poll says what is wrong
  if (isFirst || thisPoll % JOBS_EVERY === 0) pollJobs();
}

function lock() {
  $("main").hidden = true;
  showState("locked", "leaving");
  show("#reason", apiKey ? "That key was not accepted." : "This cluster needs its key.");
  $("#login").hidden = false;
  $("#key").focus();
}

onSubmit("#login", async () => {
  apiKey = $("#key").value.trim();
  $("#key").value = "";
  $("#login").hidden = true;
  await poll();
  if (!$("main").hidden) $("main").focus();
});

// The status.

function showState(text, tone, notice = "") {
  show("#state", text);
  show("#notice", notice);
  $("#state").className = `pill ${tone}`;
  $("#notice").className = `card ${tone}`;
  $("#notice").hidden = !notice;
  document.title = text === "serving" ? "kvbaton" : `${text} · kvbaton`;
}

function drawState({ state, workers, wanted_workers: wanted }) {
  const numWell = workers.filter(({ health }) => health === "ok").length;
  const notices = {
    starting: ["warn", "The cluster is starting, and takes no requests yet."],
    serving: ["good", ""],
    degraded: ["warn", `${numWell} of ${count(Math.max(wanted, workers.length), "worker")} can serve.`],
    down: ["bad", "No worker can serve. Requests wait until one does."],
    draining: ["warn", "The cluster is stopping. It finishes the requests under way, and refuses new ones."],
  };
  showState(state, ...notices[state]);
}

function draw(status) {
  cluster = status;
  drawState(status);
  show("#model", status.model);
  drawTrends(status);
  drawLatency(status, "ttft_ms", "Time to first token");
  drawLatency(status, "gap_ms", "Gap between tokens");
  drawControl(status);
  showTable("#workers", ["Id", "Role", "Node", "Running", "Waiting", "Preempted", "KV pool"], status.workers.map(workerRow));
  drawCounts(status);
  show("#events", ...status.events.toReversed().map(eventItem));
  $("main").hidden = false;
}

function drawCounts({ load, worker_range: range, last_change: change, totals, queued, waiting_streams: waiting, refused, failed }) {
  const stalled = waiting.count && `${count(waiting.count, "stream")} waiting, for up to ${duration(1000 * waiting.longest_s)}`;
  show("#waiting", listed(`${number(queued)} queued`, stalled));
  $("#waiting").className = stalled ? "error" : "quiet";
  show("#balance", listed(
    `Prompts need ${number(load.prefill, 1)} workers and streams ${number(load.decode, 1)}`,
    range.min < range.max && `scaling between ${range.min} and ${range.max}`,
    change && `last change: ${change}`,
  ));
  show("#totals", listed(
    `${count(totals.lost_workers, "worker")} lost`,
    `${count(totals.replays, "request")} replayed`,
    `${count(totals.failed_transfers, "transfer")} failed`,
    `${count(totals.recomputed_handoffs, "handoff")} recomputed`,
  ));
  const byReason = (counts) =>
    Object.entries(counts).filter(([, n]) => n).map(([reason, n]) => `${number(n)} ${words(reason)}`).join(", ") || "none";
  show("#problems", listed(`Refused: ${byReason(refused)}`, `Failed: ${byReason(failed)}`));
}

function drawTrends({ totals, links, goodput }) {
  const now = { ...totals, good: goodput.good, at: Date.now() };
  const restarted = samples.length && Object.keys(totals).some((name) => totals[name] < samples.at(-1)[name]);
  samples = [...(restarted ? [] : samples.slice(-HISTORY)), now];
  const growth = (name, per, scale) => samples.slice(1).map((later, i) => {
    const earlier = samples[Math.max(0, i + 1 - SMOOTHING)];
    return later[per] > earlier[per] ? (scale * (later[name] - earlier[name])) / (later[per] - earlier[per]) : 0;
  });

  const output = growth("output_tokens", "at", 1000);
  const served = `${count(totals.output_tokens, "token")} for ${count(totals.requests, "request")}`;
  drawTrend("#output", "Output", output, output.at(-1), "tokens/s", served);

  const share = goodput.share === null ? "no request has ended" : `${number(100 * goodput.share)}% kept both limits`;
  drawTrend("#goodput", "Goodput", growth("good", "at", 1000), goodput.requests_per_s, "requests/s", `last minute: ${share}`);

  const hits = `${number(totals.cached_tokens)} of ${number(totals.prompt_tokens)} so far`;
  const hitShare = (100 * totals.cached_tokens) / totals.prompt_tokens;
  drawTrend("#cache", "Cache hits", growth("cached_tokens", "prompt_tokens", 100), hitShare, "% of prompt tokens", hits);

  const moved = growth("blocks_moved", "at", 1000);
  const kinds = [...new Set(links.map(({ link }) => words(link)))].join(", ");
  const moves = `${count(totals.blocks_moved, "block")} moved${kinds && ` by ${kinds}`}`;
  drawTrend("#transfer", "KV transfer", moved, moved.at(-1), "blocks/s", moves);
}

function drawTrend(id, title, values, figure, unit, detail) {
  const top = Math.max(1, ...values);
  const points = values.map((value, i) => `${i / Math.max(1, values.length - 1)},${1 - value / top}`).join(" ");
  const shape = (tag, attributes) => withAttributes(document.createElementNS(SVG, tag), attributes);
  const line = shape("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none", "aria-hidden": "true" });
  line.append(shape("polygon", { points: values.length > 1 ? `0,1 ${points} 1,1` : "" }), shape("polyline", { points }));
  const headline = element("span", "figure", Number.isFinite(figure) ? rounded(figure) : "–");
  show(id, element("h2", "", title), element("p", "", headline, " ", element("span", "quiet", unit)), element("p", "quiet", detail), line);
}

function drawLatency(status, name, title) {
  const limit = status.slo[name];
  const full = Math.max(1.25 * limit, ...Object.values(status[name]));
  $(`#${name}`).style.setProperty("--limit", `${(100 * limit) / full}%`);
  const rows = Object.entries(status[name]).map(([percentile, ms]) => element(
    "div", `percentile ${ms > limit ? "bad" : "good"}`,
    element("span", "quiet", percentile), bar(ms / full), element("b", ms > limit ? "over" : "", duration(ms)),
  ));
  const caption = element("span", "quiet", `last minute · limit ${duration(limit)}`);
  show(`#${name}`, element("div", "heading", element("h2", "", title), caption), ...rows);
}

function workerRow(worker) {
  const role = worker.leaving ? "leaving" : worker.role;
  const isWell = worker.health === "ok";
  const { total, used, cached } = worker.blocks;
  const overflow = worker.overflow && `${number(worker.overflow.blocks.used)} overflow to ${worker.overflow.tier}`;
  const pool = listed(`${number(used)} used`, `${number(cached)} cached`, count(total, "block"), overflow);
  const cells = [
    element("b", "", worker.id),
    element("span", "pill", isWell ? role : `${role}, ${worker.health}`),
    [worker.node, element("div", "quiet", `${worker.backend} · pid ${worker.pid}`)],
    number(worker.running),
    number(worker.waiting),
    number(worker.preemptions),
    [bar(used / total, cached / total), element("span", "quiet", pool)],
  ];
  return { key: worker.id, tone: isWell ? role : "bad", cells };
}

function eventItem({ time, kind, message, cost, count: times }) {
  const replays = cost && `${count(cost.replayed_requests, "request")} replayed, of ${count(cost.replayed_tokens, "token")}`;
  const failures = cost?.failed_requests && `${number(cost.failed_requests)} failed`;
  const isBad = kind === "worker_lost" || kind.endsWith("_failed");
  const text = element("span", isBad ? "error" : "", listed(message, times > 1 && `${times} times`, replays, failures));
  return keyed(time, element("li", "", element("span", "quiet", clock(time)), " ", text));
}

// The ratio.

let choices = ""; // what the control was last built for
let inForce = ""; // its choice that the cluster has
let failedRatio = null; // that the error beside the control is about

// It is built again only when the cluster changes, so that a poll does not undo a choice that is being made.
function drawControl({ ratio, wanted_workers: wanted }) {
  if (choices !== `${ratio} of ${wanted}`) {
    choices = `${ratio} of ${wanted}`;
    const options = [new Option("auto", "auto"), new Option("colocated", "colocated")];
    for (let n = 1; n < wanted; n++) options.push(new Option(`${n} prefill : ${wanted - n} decode`, `${n}:${wanted - n}`));
    const share = (written) => written.split(":").map(Number).reduce((prefill, decode) => prefill / (prefill + decode));
    let current = options.find(({ value }) => value === ratio || share(value) === share(ratio));
    if (!current) { // a ratio that these workers only come near
      current = new Option(ratio, ratio);
      options.unshift(current);
    }
    $("#ratio").replaceChildren(...options);
    inForce = current.value;
    $("#ratio").value = inForce;
  }
  if (failedRatio === inForce) showRatioError(null, ""); // only the answer was lost
  noteChoice();
}

function noteChoice() {
  setUsable("#apply", $("#ratio").value !== inForce);
}

function showRatioError(ratio, text) {
  failedRatio = ratio;
  show("#refusal", text);
}

// Returns false if it was the key that was refused.
async function applyRatio(key) {
  const ratio = $("#ratio").value;
  showRatioError(null, "");
  try {
    await call("ratio", { body: { ratio }, key });
    apiKey = key; // the admin key opens everything
  } catch (error) {
    if (error.status === 401 || (error.status === 403 && error.message.includes("server.admin_key"))) return false;
    showRatioError(ratio, `Could not change the ratio: ${error.message}.`);
  }
  poll();
  return true;
}

$("#ratio").addEventListener("change", noteChoice);
onSubmit("#control", async () => {
  if (!isUsable("#apply") || (await applyRatio(apiKey))) return;
  show("#admin-reason", "Changing this cluster needs its admin key.");
  $("#admin").showModal();
});
onSubmit("#admin-form", async () => {
  const key = $("#admin-key").value.trim();
  $("#admin-key").value = "";
  if (await applyRatio(key)) $("#admin").close("sent");
  else show("#admin-reason", "That is not the admin key.");
});
$("#admin-cancel").addEventListener("click", () => $("#admin").close());
$("#admin").addEventListener("close", () => {
  if (!$("#admin").returnValue) $("#ratio").value = inForce; // the change is abandoned
  $("#admin").returnValue = "";
  $("#admin-key").value = "";
  noteChoice();
});

// Requests.

function routeOf({ prefill_worker: from, decode_worker: to, link, blocks_moved: moved }) {
  if (from === null) return "–";
  return from === to ? `worker ${to}` : `worker ${from} → ${to}, ${count(moved, "block")} by ${words(link ?? "handoff")}`;
}

const outcomeOf = ({ outcome, reason }) => (reason ? `${outcome}: ${words(reason)}` : outcome);
const tokensOf = (request) => `${number(request.prompt_tokens)} in, ${number(request.completion_tokens)} out`;

function requestDetails(request) {
  const phases = ["queue", "prefill", "handoff", "decode", "replay"].filter((name) => request[`${name}_ms`]);
  const facts = {
    Id: listed(request.id, request.request_id),
    Ended: listed(clock(request.time), outcomeOf(request)),
    Route: routeOf(request),
    Tokens: listed(tokensOf(request), `${number(request.cached_tokens)} cached`),
    Time: listed(duration(request.total_ms), ...phases.map((name) => `${name} ${duration(request[`${name}_ms`])}`)),
  };
  const pairs = Object.entries(facts).map(([name, fact]) => [element("dt", "quiet", name), element("dd", "", fact)]);
  return element("dl", "", ...pairs.flat());
}

function drawRequests({ requests }) {
  const rows = requests.map((request) => {
    const ids = [request.id, element("div", "quiet", listed(request.path, request.request_id))];
    const outcome = element("span", request.reason ? "error" : "", outcomeOf(request));
    const cells = [clock(request.time), ids, outcome, tokensOf(request), routeOf(request), duration(request.total_ms)];
    return { key: `${request.time} ${request.id}`, tone: "", cells };
  });
  showTable("#requests", ["Ended", "Id", "Outcome", "Tokens", "Route", "Took"], rows);
}

const findRequest = (id) => call(`requests/${encodeURIComponent(id)}`);

onSubmit("#lookup", async () => {
  try {
    show("#found", requestDetails(await findRequest($("#request-id").value.trim())));
  } catch (error) {
    show("#found", element("p", "error", `Could not look that up: ${error.message}.`));
  }
});

// A model with no chat template continues the text instead.
async function generate(text) {
  const settings = { max_tokens: Math.min(ANSWER_TOKENS, Math.ceil((cluster.max_model_len ?? Infinity) / 2)) };
  const post = (path, fields) => call(path, { body: { ...settings, ...fields }, timeoutMs: ANSWER_TIMEOUT_MS });
  try {
    const { id, choices: [choice] } = await post("v1/chat/completions", { messages: [{ role: "user", content: text }] });
    return { id, text: choice.message.content || choice.message.reasoning_content || "" };
  } catch (error) {
    if (!error.message.includes("no chat template")) throw error;
    const { id, choices: [choice] } = await post("v1/completions", { prompt: text });
    return { id, text: choice.text };
  }
}

onSubmit("#try", async () => {
  if (!isUsable("#send")) return;
  setUsable("#send", false);
  show("#answer", element("p", "text quiet", "Generating…"));
  try {
    const { id, text } = await generate($("#prompt").value);
    const details = await findRequest(id).then(requestDetails, () => "");
    show("#answer", element("p", "text", text), details);
  } catch (error) {
    show("#answer", element("p", "text error", `There is no answer: ${error.message}.`));
  }
  setUsable("#send", true);
});

// Jobs.

const JOB_TONES = { running: "decode", done: "good", paused: "warn", unreadable: "bad" };
const canCancel = ({ state }) => state === "running" || state === "paused";

async function pollJobs() {
  const answer = await call("jobs").catch(() => null); // the status says what is wrong
  if (!answer) return;
  const latestFirst = answer.jobs.toReversed();
  const shown = latestFirst.filter((job, index) => index < MAX_JOBS || canCancel(job));
  showTable("#jobs", ["Id", "State", "Progress", "Action"], shown.map(jobRow));
  $("#jobs-card").hidden = !shown.length;
}

function jobRow(job) {
  const progress = listed(`${number(job.succeeded + job.failed)} of ${number(job.total)}`, job.failed && `${number(job.failed)} failed`);
  const cancel = withAttributes(element("button", "plain", "Cancel"), { "data-job": job.id, "aria-label": `Cancel ${job.id}` });
  const cells = [
    [job.id, element("div", "quiet", job.model)],
    [element("span", "pill", job.state), element("div", "quiet", job.reason ?? "")],
    [bar(job.succeeded / job.total, job.failed / job.total), element("span", "quiet", progress)],
    canCancel(job) ? cancel : "–",
  ];
  return { key: job.id, tone: JOB_TONES[job.state] ?? "leaving", cells };
}

$("#jobs").addEventListener("click", async ({ target }) => {
  if (!target.dataset.job) return;
  show("#job-error", "");
  try {
    await call(`jobs/${encodeURIComponent(target.dataset.job)}/cancel`, { body: {} });
    $("#jobs-title").focus(); // the button is about to go
  } catch (error) {
    show("#job-error", `Could not cancel the job: ${error.message}.`);
  }
  pollJobs();
});

poll();
