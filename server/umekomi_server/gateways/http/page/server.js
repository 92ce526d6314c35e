
// The panel that shows the server's load and workers.

const rates = []; // of the last minute

function rateHistory(rate) {
  rates.push(rate);
  rates.splice(0, rates.length - 60);
  const [svg, line] = ["svg", "polyline"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  const attributes = { id: "history", viewBox: "0 0 59 20", preserveAspectRatio: "none", role: "img", "aria-label": say("history") };
  for (const [name, value] of Object.entries(attributes)) svg.setAttribute(name, value);
  const top = Math.max(1, ...rates);
  line.setAttribute("points", rates.map((one, at) => `${60 - rates.length + at},${19 - 18 * one / top}`).join(" "));
  svg.append(line);
  return svg;
}

function serverPanel(status) {
  const seconds = Math.round(status.periods.per_second_seconds);
  const chunks = status.periods.latency_chunks.toLocaleString();
  const whole = (number) => Math.round(number).toLocaleString();
  const row = (tag, cells) => element("tr", cells.map((text) => element(tag, text)));
  const load = (id) => element("table", [
    row("th", ["", say("rate", seconds), say("device", seconds), say("total")]),
    ...status[id].map(({ name, per_second, totals }) => row("td", [
      name, whole(per_second.texts), `${whole(100 * per_second.device_seconds)}%`, whole(totals.texts),
    ])),
  ], { id });
  const figures = [
    [say("rate", seconds), whole(status.per_second.texts)],
    ...["p50", "p99"].map((name) => [say("latency", name, chunks), `${status.latency_ms[name].toFixed(1)} ms`]),
    [say("queued"), whole(status.queues.chunks)],
    [say("bottleneck"), status.bottleneck ?? say("none")],
  ];
  const workers = status.workers.map(({ role, device, model, state, restarts }) => row("td", [
    `${role} ${device} ${status.models.length > 1 ? model : ""}`, say(state), say("restarts", restarts),
  ]));
  return [
    heading("server"),
    element("dl", figures.flatMap(([name, value]) => [element("dt", name), element("dd", value)])),
    status.reload.error ? element("p", say("reloadFailed", status.reload.error)) : "",
    rateHistory(status.per_second.texts),
    heading("models"), load("models"),
    heading("users"), load("users"),
    heading("workers"), element("table", workers, { id: "workers" }),
  ];
}

function whyUnhealthy(status) {
  if (status.healthy) return "";
  const down = status.workers.filter(({ state, restarts, last_failure }) => !["idle", "busy"].includes(state) && (restarts || last_failure));
  return down.map(({ role, model, last_failure }) => say("workerDown", role, model || "umekomi", last_failure ?? "")).join(" ") || say("stopping");
}
