"use strict";

const MOST_SENTENCES = 40;
const $ = (id) => document.getElementById(id);
const rates = [];
let latest = null;
let shownFingerprint = null;

// Strings become text nodes, never markup.
function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...[children].flat());
  return node;
}

async function ask(path, body, signal) {
  const key = $("key").value.trim();
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(`api/${path}`, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
  if (response.status === 401) $("key-field").hidden = false;
  const content = await response.json();
  if (!response.ok) throw new Error(content.error.message);
  return content;
}

function showHeat(texts, rows) {
  const least = Math.min(...rows.flat());
  const cell = (value) => {
    const strength = (value - least) / (1 - least || 1);
    const node = element("td", value.toFixed(2), { className: strength > 0.55 ? "dark" : "" });
    node.style.background = `hsl(215 70% ${96 - 62 * strength}%)`;
    return node;
  };
  $("heat").replaceChildren(
    element("tr", [element("th"), ...texts.map((_, at) => element("th", `${at + 1}`))]),
    ...rows.map((row, at) => element("tr", [element("th", `${at + 1}. ${texts[at]}`, { lang: "ja" }), ...row.map(cell)])),
  );
}

function showTokens(results) {
  const line = (name, chips) => element("div", [element("small", name), ...chips], { lang: "ja" });
  const chip = (text, className = "", title = "") => element("span", text, { className, title });
  $("tokens").replaceChildren(...results.map((result) => {
    const words = result.morphemes.map((m) => chip(m.surface, "word", `${m.reading} / ${m.lemma} / ${m.pos}`));
    const unknown = result.unknown.map((word) => chip(word, "unknown"));
    return element("li", [
      words.length ? line("words", words) : "",
      line("subwords", result.tokens.map((token) => chip(token, /^(\[UNK\]|<unk>)$/.test(token) ? "unknown" : ""))),
      unknown.length ? line("unknown", unknown) : "",
      result.windows > 1 ? line("windows", [`${result.windows}`]) : "",
    ]);
  }));
}

async function analyse() {
  latest?.abort();
  const { signal } = (latest = new AbortController());
  const lines = $("texts").value.split("\n").filter((line) => line.trim());
  const texts = lines.slice(0, MOST_SENTENCES);
  const layer = $("layer").value;
  const model = $("served").value || null;
  const pooling = { pooling_layer: layer ? Number(layer) : null, pooling_strategy: $("strategy").value || null };
  try {
    const [cut, near] = await Promise.all([ask("tokenize", { texts, model }, signal), ask("similarity", { texts, model, ...pooling }, signal)]);
    showTokens(cut.results);
    showHeat(texts, near.similarities);
    $("error").textContent = lines.length > texts.length ? `Only the first ${MOST_SENTENCES} sentences are shown.` : "";
  } catch (error) {
    if (signal.aborted) return;
    $("error").textContent = error.message;
    $("heat").replaceChildren();
  }
}

function showModels(models) {
  const names = models.map(({ name }) => name);
  const chosen = models.find(({ name }) => name === $("served").value) ?? models[0];
  if (JSON.stringify(names) !== JSON.stringify([...$("served").options].map(({ value }) => value))) {
    $("served").replaceChildren(...names.map((name) => element("option", name, { value: name, selected: name === chosen.name })));
  }
  $("model").textContent = `${chosen.model} · segmenter ${chosen.segmenter} · ${chosen.device} · ${chosen.precision}`;
  if (shownFingerprint === chosen.fingerprint) return;
  const layers = Array.from({ length: chosen.layers }, (_, at) => element("option", `${at} (${at - chosen.layers})`, { value: at }));
  $("layer").replaceChildren(element("option", "default", { value: "" }), ...layers);
  if (shownFingerprint !== null) analyse();
  shownFingerprint = chosen.fingerprint;
}

function showLoad(id, entries, recently) {
  const row = (tag, cells) => element("tr", cells.map((text) => element(tag, text)));
  $(id).replaceChildren(
    row("th", ["", `Texts/s, ${recently}`, `Device, ${recently}`, "Texts since the start"]),
    ...entries.map(({ name, per_second, totals }) => row("td", [
      name, Math.round(per_second.texts).toLocaleString(), `${Math.round(100 * per_second.device_seconds)}%`, totals.texts.toLocaleString(),
    ])),
  );
}

function showStatus(status) {
  const recently = `last ${Math.round(status.periods.per_second_seconds)} s`;
  const chunks = `last ${status.periods.latency_chunks.toLocaleString()} chunks`;
  showModels(status.models);
  showLoad("models", status.models, recently);
  showLoad("users", status.users, recently);
  const figures = {
    [`Texts a second, ${recently}`]: Math.round(status.per_second.texts).toLocaleString(),
    [`Latency, p50, ${chunks}`]: `${status.latency_ms.p50.toFixed(1)} ms`,
    [`Latency, p99, ${chunks}`]: `${status.latency_ms.p99.toFixed(1)} ms`,
    "Chunks queued": `${status.queues.chunks}`,
    "Bottleneck": status.bottleneck ?? "none",
    ...(status.reload.error && { [`The last reload failed: ${status.reload.error}`]: "" }),
  };
  $("figures").replaceChildren(...Object.entries(figures).flatMap(([name, value]) => [element("dt", name), element("dd", value)]));
  rates.push(status.per_second.texts);
  rates.splice(0, rates.length - 60);
  const top = Math.max(1, ...rates);
  $("history").firstChild.setAttribute("points", rates.map((rate, at) => `${60 - rates.length + at},${19 - 18 * rate / top}`).join(" "));
  $("workers").replaceChildren(...status.workers.map((worker) => element("tr",
    [`${worker.role} ${worker.device} ${status.models.length > 1 ? worker.model : ""}`, worker.state, `${worker.restarts} restarts`].map((text) => element("td", text)))));
}

async function watch() {
  try {
    showStatus(await ask("status"));
  } catch (error) {
    $("figures").replaceChildren(element("dt", error.message));
  }
  setTimeout(watch, 1000);
}

let pause;
for (const id of ["texts", "layer", "strategy", "key"]) {
  $(id).addEventListener("input", () => {
    clearTimeout(pause);
    pause = setTimeout(analyse, 150);
  });
}
$("served").addEventListener("input", () => {
  $("layer").value = "";
  analyse();
});
analyse();
watch();
