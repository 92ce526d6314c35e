
// What is shown always belongs to `shownFor`: the inputs, and the model that was served. Whenever those differ from
// what is on screen, the results are marked as old at once, and then computed again.

const MOST_SENTENCES = 40;
const ROOT = location.pathname.replace(/\/?$/, "/"); // A proxy may have put the page under a path.
const $ = (id) => document.getElementById(id);
let serverStatus = null; // null while the server can't be used
let shownFor = null;
let layersFor = null;
let request = new AbortController();
let watching = new AbortController();

class Trouble extends Error {
  // `isLasting` says that asking again would not help.
  constructor(isLasting, ...wording) {
    super(say(...wording));
    this.isLasting = isLasting;
  }
}

async function ask(path, body, signal) {
  const key = $("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Trouble(true, "wideKey"); // No header can hold it.
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  let response, content;
  try {
    response = await fetch(location.origin + ROOT + path, { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal });
    content = await response.json();
  } catch {
    throw new Trouble(false, "noAnswer"); // A proxy's own error page ends up here too.
  }
  if (response.ok) return content;
  if (response.status === 401) {
    $("key-field").hidden = false;
    throw new Trouble(true, key ? "wrongKey" : "needsKey");
  }
  const isLasting = response.status < 424;
  throw new Trouble(isLasting, body ? "failed" : "refused", content.error?.message ?? content.error ?? response.status);
}

const chosenModel = () => serverStatus?.models.find(({ name }) => name === $("served").value);

function kindOf({ labels, methods }) {
  if (labels.length) return labels.length === 1 ? "rerank" : "classify";
  return ["tag", "encode_sparse"].find((method) => methods.includes(method)) ?? "similarity";
}

async function compute({ model, kind, texts, query, layer, strategy }, signal) {
  const post = (path, more = {}) => ask(path, { texts, model, ...more }, signal);
  const pooling = { pooling_layer: layer ? Number(layer) : null, pooling_strategy: strategy || null };
  const main = {
    similarity: async () => similarities(texts, (await post("api/similarity", pooling)).similarities),
    classify: async () => labels(texts, (await post("api/classify")).results),
    rerank: async () => (query ? ranking(texts, await post("rerank", { query })) : main.classify()),
    tag: async () => entities(texts, (await post("api/tag")).results),
    encode_sparse: async () => heaviestTerms(texts, (await post("api/encode_sparse")).results),
  };
  const [shown, tokenized] = await Promise.all([main[kind](), post("api/tokenize")]);
  return [...shown, ...cuts(tokenized.results)];
}

function show(results, error = "", progress = "") {
  $("results").replaceChildren(...results);
  $("results").inert = false;
  $("error").textContent = error;
  $("progress").textContent = progress;
}

async function refresh() {
  const model = chosenModel();
  const kind = model && kindOf(model);
  showChoices(model, kind);
  const lines = $("texts").value.split("\n").filter((line) => line.trim());
  const texts = lines.slice(0, MOST_SENTENCES);
  const inputs = { model: model?.name, kind, texts, query: $("query").value.trim(), layer: $("layer").value, strategy: $("strategy").value };
  const wanted = JSON.stringify([inputs, lines.length, model?.fingerprint, serverStatus?.healthy, language]);
  if (wanted === shownFor) return;
  shownFor = wanted;
  request.abort();
  const { signal } = (request = new AbortController());
  if (!model || !texts.length) return show([]);
  $("results").inert = true;
  $("error").textContent = "";
  $("progress").textContent = say("working");
  await new Promise((resolve) => setTimeout(resolve, 150)); // for the next keystroke
  try {
    const results = await compute(inputs, signal);
    if (!signal.aborted) show(results, "", lines.length > texts.length ? say("tooMany", MOST_SENTENCES) : "");
  } catch (trouble) {
    if (signal.aborted) return;
    show([], trouble.message);
    if (trouble.isLasting === false) shownFor = null; // The next status tries again.
  }
}

function showChoices(model, kind) {
  $("model").textContent = model ? say("about", model.model, model.segmenter, model.device, model.precision) : "";
  if (!model) return;
  $("query-field").hidden = kind !== "rerank";
  for (const label of document.querySelectorAll(".pooling")) label.hidden = kind !== "similarity";
  if (layersFor === model.fingerprint) return;
  layersFor = model.fingerprint;
  const layers = Array.from({ length: model.layers }, (_, at) => element("option", `${at} (${at - model.layers})`, { value: at }));
  $("layer").replaceChildren($("layer").options[0], ...layers);
  $("layer").value = "";
}

function showServed() {
  const names = serverStatus.models.map(({ name }) => name);
  if (JSON.stringify(names) === JSON.stringify([...$("served").options].map(({ value }) => value))) return;
  const chosen = $("served").value;
  $("served").replaceChildren(...names.map((name) => element("option", name, { value: name, selected: name === chosen })));
}

async function watch(delay = 0) {
  watching.abort();
  const { signal } = (watching = new AbortController());
  await new Promise((resolve) => setTimeout(resolve, delay));
  if (signal.aborted) return;
  const found = await ask("api/status", undefined, AbortSignal.any([signal, AbortSignal.timeout(8000)])).catch((trouble) => trouble);
  if (signal.aborted) return;
  serverStatus = found instanceof Error ? null : found;
  const notice = serverStatus ? whyUnhealthy(serverStatus) : found.message;
  if ($("notice").textContent !== notice) $("notice").textContent = notice; // A screen reader says it each time it is set.
  $("server").hidden = !serverStatus;
  $("server").replaceChildren(...(serverStatus ? serverPanel(serverStatus) : []));
  if (serverStatus) showServed();
  refresh();
  watch(found.isLasting ? 10_000 : 1000); // The server logs each wrong key.
}

function showWording() {
  document.documentElement.lang = language;
  for (const node of document.querySelectorAll("[data-says]")) node.textContent = say(node.dataset.says);
}

$("api").href = `${location.origin}${ROOT}docs`;
$("language").addEventListener("click", () => {
  localStorage.setItem("umekomi-language", (language = language === "ja" ? "en" : "ja"));
  showWording();
  watch();
});
$("key").addEventListener("input", () => watch(300));
document.addEventListener("input", refresh);
// This also fires on going back, when the browser puts the old inputs in without any other event.
addEventListener("pageshow", () => {
  serverStatus = null;
  refresh();
  watch();
});
showWording();
