"use strict";

const MOST_SENTENCES = 40;
const $ = (id) => document.getElementById(id);
const rates = [];
let latest = null;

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
  const pooling = { pooling_layer: layer ? Number(layer) : null, pooling_strategy: $("strategy").value || null };
  try {
    const [cut, near] = await Promise.all([ask("tokenize", { texts }, signal), ask("similarity", { texts, ...pooling }, signal)]);
    showTokens(cut.results);
    showHeat(texts, near.similarities);
    $("error").textContent = lines.length > texts.length ? `Only the first ${MOST_SENTENCES} sentences are shown.` : "";
  } catch (error) {
    if (signal.aborted) return;
    $("error").textContent = error.message;
    $("heat").replaceChildren();
  }
}

function showStatus(status) {
  $("model").textContent = `${status.model} · segmenter ${status.segmenter} · ${status.device} · ${status.precision}`;
  for (let layer = $("layer").length - 1; layer < status.layers; layer++) {
    $("layer").append(element("option", `${layer} (${layer - status.layers})`, { value: layer }));
  }
  const figures = {
    "Texts a second": Math.round(status.per_second.texts).toLocaleString(),
    "Latency, p50": `${status.latency_ms.p50.toFixed(1)} ms`,
    "Latency, p99": `${status.latency_ms.p99.toFixed(1)} ms`,
    "Chunks queued": `${status.queues.chunks}`,
    "Bottleneck": status.bottleneck ?? "none",
  };
  $("figures").replaceChildren(...Object.entries(figures).flatMap(([name, value]) => [element("dt", name), element("dd", value)]));
  rates.push(status.per_second.texts);
  rates.splice(0, rates.length - 60);
  const top = Math.max(1, ...rates);
  $("history").firstChild.setAttribute("points", rates.map((rate, at) => `${60 - rates.length + at},${19 - 18 * rate / top}`).join(" "));
  $("workers").replaceChildren(...status.workers.map((worker) => element("tr",
    [`${worker.role} ${worker.device}`, worker.state, `${worker.restarts} restarts`].map((text) => element("td", text)))));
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
analyse();
watch();
