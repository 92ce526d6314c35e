
// Each function here turns a reply into elements.

// Strings become text nodes, never markup.
function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...[children].flat());
  return node;
}

const japanese = (tag, children, properties) => element(tag, children, { lang: "ja", ...properties });
const numbered = (texts, at) => `${at + 1}. ${texts[at]}`;
const heading = (name) => element("h2", say(name));

function similarities(texts, rows) {
  const least = Math.min(...rows.flat());
  const cell = (value) => {
    const strength = (value - least) / (1 - least || 1);
    const node = element("td", value.toFixed(2), { className: strength > 0.6 ? "dark" : "" });
    node.style.background = `hsl(215 70% ${96 - 62 * strength}%)`;
    return node;
  };
  const table = element("table", [
    element("tr", [element("th"), ...texts.map((_, at) => element("th", `${at + 1}`))]),
    ...rows.map((row, at) => element("tr", [japanese("th", numbered(texts, at), { title: texts[at] }), ...row.map(cell)])),
  ], { id: "heat" });
  const shown = [heading("similarity"), element("div", table, { className: "scroll" })];
  const pairs = rows.flatMap((row, first) => row.map((value, second) => ({ value, first, second })).slice(first + 1));
  if (!pairs.length) return shown;
  const { value, first, second } = pairs.reduce((best, pair) => (pair.value > best.value ? pair : best));
  return [
    ...shown,
    element("p", [`${least.toFixed(2)} ${say("lessAlike")}`, element("span"), `1.00 ${say("moreAlike")}`], { id: "legend" }),
    element("p", [say("closest", value.toFixed(2)), ...[first, second].map((at) => japanese("b", numbered(texts, at)))], { id: "closest" }),
  ];
}

// A bar is drawn only for a score that runs from 0 to 1.
function scoreRow(name, score, hasBar) {
  const bar = hasBar ? element("meter", [], { value: score }) : "";
  return element("tr", [japanese("th", name), element("td", score.toFixed(3)), element("td", bar)]);
}

function labels(texts, results) {
  const MOST_LABELS = 5;
  const item = ({ label, scores }, at) => {
    const best = Object.entries(scores).sort(([, one], [, other]) => other - one).slice(0, MOST_LABELS);
    const rows = best.map(([name, score]) => scoreRow(name, score, label !== null));
    return element("li", [japanese("div", texts[at]), element("table", rows, { className: "scores" })]);
  };
  return [heading("labels"), element("ol", results.map(item), { id: "labels" })];
}

function ranking(texts, ranks) {
  const rows = ranks.map(({ index, score }) => scoreRow(numbered(texts, index), score, true));
  return [heading("ranking"), element("table", rows, { id: "ranking", className: "scores" })];
}

function entities(texts, results) {
  const item = (found, at) => {
    const characters = [...texts[at]]; // Spans count code points, and JavaScript's strings don't.
    const parts = [];
    let done = 0;
    for (const { label, text, span: [start, end], score } of found) {
      parts.push(characters.slice(done, start).join(""), element("mark", [text, element("small", `${label} ${score.toFixed(2)}`)]));
      done = end;
    }
    return japanese("li", [...parts, characters.slice(done).join("")]);
  };
  return [heading("entities"), element("ol", results.map(item), { id: "entities" })];
}

const chip = (text, className = "") => element("span", text, { className: `chip ${className}` });

function heaviestTerms(texts, results) {
  const MOST_TERMS = 15;
  const item = ({ tokens, weights }, at) => {
    const best = tokens.map((token, entry) => [token, weights[entry]]).sort(([, one], [, other]) => other - one);
    const chips = best.slice(0, MOST_TERMS).map(([token, weight]) => chip(`${token} ${weight.toFixed(2)}`));
    return japanese("li", [element("div", texts[at]), ...chips]);
  };
  return [heading("weights"), element("ol", results.map(item), { id: "terms" })];
}

function cuts(results) {
  const line = (name, chips) => (chips.length ? element("div", [element("small", say(name)), japanese("span", chips)]) : "");
  const item = (result) => {
    const about = element("div", [], { className: "about", ariaLive: "polite" });
    const words = result.morphemes.map(({ surface, reading, lemma, pos }) => {
      const show = () => about.replaceChildren(say("morpheme", surface, reading || "–", lemma, pos));
      return element("button", surface, { type: "button", className: "chip word", onclick: show, onfocus: show, onmouseenter: show });
    });
    return element("li", [
      line("words", words),
      words.length ? about : "",
      line("subwords", result.tokens.map((token) => chip(token, /^(\[UNK\]|<unk>)$/.test(token) ? "unknown" : ""))),
      line("unknown", result.unknown.map((word) => chip(word, "unknown"))),
      line("windows", result.windows > 1 ? [`${result.windows}`] : []),
    ]);
  };
  return [heading("cuts"), element("ol", results.map(item), { id: "tokens" })];
}
