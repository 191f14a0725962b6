"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const LOOKS = {
  passed: ["✓", "pass"],
  xfailed: ["▲", "known fault"],
  failed: ["✗", "fail"],
  unsupported: ["–", "unsupported"],
  refused: ["⊘", "refused by design"],
  compiled: ["c", "compiled, not run"],
  skipped: ["·", "not run"],
};
const PAGE = 250;
const htpOf = new Map(data.socs);
const byId = (id) => document.getElementById(id);
let rowsShown = PAGE;

// Strings become text nodes, so nothing from a test is ever parsed as HTML.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child !== null && child !== undefined && child !== false && child !== ""));
  return node;
}

function group(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

function valuesOf(results, field, order) {
  const rank = (value) => (order.includes(value) ? order.indexOf(value) : order.length);
  return [...new Set(results.map((result) => result[field]))].sort((a, b) => rank(a) - rank(b));
}

const socsOf = (results) => valuesOf(results, "soc", [...htpOf.keys()]);
const precisionsOf = (results) => valuesOf(results, "precision", data.precisions);
const mark = (outcome) => element("span", { className: `mark ${outcome}`, title: LOOKS[outcome][1] }, LOOKS[outcome][0]);
const toolchainText = (tools) => Object.entries(tools).map(([name, version]) => `${name === "qnn" ? "QNN" : name} ${version}`).join(", ");

function chosen() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const wanted = ["target", "soc", "precision"].map((field) => [field, byId(field).value]).filter(([, value]) => value);
  return data.results.filter((result) => wanted.every(([field, value]) => result[field] === value) && words.every((word) => result.text.includes(word)));
}

function drawGrid() {
  const results = chosen();
  const counts = group(results, (result) => result.outcome);
  const always = ["passed", "xfailed", "failed", "unsupported", "skipped"];
  byId("legend").replaceChildren(
    ...Object.keys(LOOKS).filter((outcome) => always.includes(outcome) || counts.has(outcome)).map((outcome) =>
      element("span", {}, mark(outcome), ` ${LOOKS[outcome][1]}: ${counts.get(outcome)?.length ?? 0}`)),
  );
  const partial = counts.get("passed")?.filter((result) => result.ops_checked === false).length;
  if (partial) byId("legend").append(element("span", {}, `* only the outputs were checked: ${partial}`));
  // The outcome picks rows, not results, so that a failure is seen beside its neighbours.
  const outcome = byId("outcome").value;
  const ops = [...group(results, (result) => result.op)]
    .filter(([, some]) => !outcome || some.some((result) => result.outcome === outcome))
    .sort(([a], [b]) => (a < b ? -1 : 1));
  const visible = ops.flatMap(([, some]) => some);
  const socs = socsOf(visible), precisions = precisionsOf(visible);
  const first = (index) => (index === 0 ? "first" : "");
  const head = element("thead", { className: precisions.length > 4 ? "crowded" : "" },
    element("tr", {}, element("td"), ...socs.map((soc) =>
      element("th", { colSpan: precisions.length, className: "first", scope: "colgroup" }, htpOf.has(soc) ? `${soc} (v${htpOf.get(soc)})` : soc))),
    element("tr", {}, element("th", {}, ops.length ? "op" : "No result matches."), ...socs.flatMap(() =>
      precisions.map((precision, index) => element("th", { className: first(index), scope: "col" }, precision || "other")))),
  );
  const rows = ops.slice(0, rowsShown).map(([op, some]) => {
    const cells = group(some, (result) => `${result.soc} ${result.precision}`);
    return element("tr", {}, element("th", { scope: "row", title: op }, op), ...socs.flatMap((soc) =>
      precisions.map((precision, index) => element("td", { className: first(index) }, cell(cells.get(`${soc} ${precision}`))))));
  });
  byId("grid").replaceChildren(head, element("tbody", {}, ...rows));
  Object.assign(byId("more"), { hidden: ops.length <= rowsShown, textContent: `Show more (${ops.length - rowsShown} ops left)` });
}

function cell(results) {
  if (!results) return mark("skipped");
  results.sort((a, b) => data.outcomes.indexOf(a.outcome) - data.outcomes.indexOf(b.outcome));
  const { outcome, op, soc, precision, target } = results[0];
  const alike = results.filter((result) => result.outcome === outcome).length;
  const heading = `${op}, ${precision || "other"}, ${soc}, ${target}`;
  const partial = outcome === "passed" && results.some((result) => result.ops_checked === false);
  const title = `${heading}: ${LOOKS[outcome][1]} in ${alike} of ${results.length}${partial ? "; only the outputs were checked" : ""}`;
  const share = alike < results.length && element("small", {}, `${alike}/${results.length}`);
  const button = element("button", { className: `mark ${outcome}`, title, ariaLabel: title }, LOOKS[outcome][0], partial && "*", share);
  button.onclick = () => {
    document.querySelector("[aria-pressed]")?.removeAttribute("aria-pressed");
    button.ariaPressed = "true";
    byId("details").replaceChildren(element("h2", {}, heading), ...results.map((result, index) => details(result, index === 0)));
  };
  return button;
}

function details(result, open) {
  const accuracy = result.accuracy ?? {};
  const figures = [["target~float", accuracy.sqnr_db], ["target~quantized", accuracy.backend_sqnr_db], ["quantized~float", accuracy.quantization_sqnr_db]]
    .filter(([, db]) => typeof db === "number").map(([name, db]) => `${name} ${db >= 200 ? "exact" : `${db.toFixed(1)} dB`}`);
  const line = (label, text) => text !== undefined && text !== "" && element("p", {}, element("b", {}, `${label}: `), String(text));
  return element("details", { open },
    element("summary", { title: result.name }, mark(result.outcome), ` ${result.name.split("::").pop()}`),
    result.message && element("pre", {}, result.message),
    line("Failing stage", result.stage),
    line("Accuracy", figures.join(", ")),
    line("Check", result.check),
    ...(result.notes ?? []).map((note) => line("Note", note)),
    ...(result.workarounds ?? []).map((text) => line("Rewritten", text)),
    line("Ops", result.ops.join(", ")),
    line("Partitions", result.partitions),
    line("Device", result.device),
    line("Toolchain", data.toolchains.length > 1 ? toolchainText(data.toolchains[result.toolchain]) : ""),
    result.profile && profile(result.profile),
    result.rerun && element("pre", { className: "command", title: "Rerun command" }, result.rerun),
  );
}

function profile({ p50_ms, p90_ms, device, thermal, op_cycles }) {
  const where = device ? `on ${device}, thermal ${thermal}` : "on the emulator, not device latency";
  const ops = Object.entries(op_cycles).sort(([, a], [, b]) => b - a);
  const bars = ops.slice(0, 20).flatMap(([name, cycles]) => {
    const bar = element("div", { className: "bar" });
    bar.style.width = `${(100 * cycles) / (ops[0][1] || 1)}%`;
    return [element("span", { title: name }, name), element("span", {}, bar), element("span", {}, Math.round(cycles).toLocaleString("en"))];
  });
  return element("div", {},
    element("p", {}, element("b", {}, "Latency: "), `p50 ${p50_ms.toFixed(3)} ms, p90 ${p90_ms.toFixed(3)} ms (${where})`),
    ops.length > 0 && element("p", {}, element("b", {}, "Cycles per op"), ops.length > 20 && ` (the top 20 of ${ops.length})`),
    element("div", { className: "chart" }, ...bars));
}

function drawHeader() {
  byId("toolchains").textContent = data.toolchains.map(toolchainText).filter(Boolean).join(" | ");
  Object.assign(byId("incomplete"), { hidden: !data.incomplete.length, textContent: `Incomplete run: ${data.incomplete.join(", ")}` });
  if (data.changes) {
    const counts = [...group(data.changes, (change) => change.kind)].map(([kind, some]) => `${some.length} ${kind}`);
    byId("changes").hidden = false;
    byId("changes").append(
      element("summary", {}, `Since the earlier run: ${counts.join(", ") || "no change"}`),
      element("ul", {}, ...data.changes.slice(0, 500).map((change) =>
        element("li", {}, element("b", {}, change.kind), ` ${change.name} (${change.soc}, ${change.target}): ${change.detail}`))));
  }
  const offer = (id, values, label = String) => byId(id).append(...values.map((value) => new Option(value ? label(value) : "all", value)));
  // The target has no "all": a device's results and the emulator's never share a grid.
  const targets = group(data.results, (result) => result.target);
  offer("target", valuesOf(data.results, "target", ["device", "emulator"]), (target) => `${target} (${targets.get(target).length})`);
  offer("outcome", ["", ...valuesOf(data.results, "outcome", data.outcomes)], (outcome) => LOOKS[outcome][1]);
  offer("soc", ["", ...socsOf(data.results)]);
  offer("precision", ["", ...precisionsOf(data.results).filter(Boolean)]);
}

for (const result of data.results) result.text = [result.name, result.message, ...result.ops].join(" ").toLowerCase();
byId("filters").onsubmit = () => false;
byId("filters").oninput = () => { rowsShown = PAGE; drawGrid(); };
byId("more").onclick = () => { rowsShown += PAGE; drawGrid(); };
drawHeader();
drawGrid();
