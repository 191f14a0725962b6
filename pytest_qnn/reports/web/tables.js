// The views beside the grid. Each returns how many rows it may show, and how many it has.
const change = (result) => (result.baseline_p50_ms ? result.p50_ms / result.baseline_p50_ms - 1 : undefined);
const milliseconds = (value) => value.toFixed(3);
const COLUMNS = {
  test: ["Test", (result) => shortName(result.name)],
  median: ["Median, ms", (result) => result.p50_ms, milliseconds],
  baseline: ["Baseline, ms", (result) => result.baseline_p50_ms ?? undefined, milliseconds],
  change: ["Change", change, (share) => `${share > 0 ? "+" : ""}${(100 * share).toFixed(1)}%`],
  p90: ["90th percentile, ms", (result) => result.p90_ms, milliseconds],
  soc: ["SoC", (result) => result.soc],
  precision: ["Precision", (result) => result.precision],
  where: ["Measured on", ({ device, thermal }) => (device ? `${device} (thermal ${thermal})` : "emulator")],
};

function drawTable(about, head, rows) {
  byId("legend").textContent = about;
  byId("grid").className = "figures";
  byId("grid").replaceChildren(element("thead", { hidden: !rows.length }, element("tr", {}, ...head)), element("tbody", {}, ...rows));
}

const methodOf = (result) => (result.method ? ` (${result.method})` : "");
const titles = (...texts) => texts.map((title) => element("th", { scope: "col" }, title));

function drawLatency(view, results, limit) {
  const profiled = results.filter((result) => result.p50_ms !== null);
  const compared = profiled.some((result) => result.baseline_p50_ms);
  const columns = Object.entries(COLUMNS).filter(([key]) => compared || !["baseline", "change"].includes(key));
  const asked = columns.some(([key]) => key === view.sort?.replace("-", ""));
  const sort = asked ? view.sort : compared ? "-change" : "-median";
  const sign = sort.startsWith("-") ? -1 : 1, by = sort.replace("-", ""), valueOf = COLUMNS[by][1];
  profiled.sort((one, other) => {
    const a = valueOf(one), b = valueOf(other);
    return (a === undefined) - (b === undefined) || sign * ((a > b) - (a < b));
  });
  const head = columns.map(([key, [title, , format]]) => {
    const next = (key === by ? sign > 0 : format) ? `-${key}` : key;
    const button = element("button", { id: `sort-${key}`, onclick: () => (go({ sort: next }), byId(`sort-${key}`).focus()) }, title, key === by && (sign > 0 ? " ▲" : " ▼"));
    return element("th", { scope: "col", ariaSort: key === by ? (sign > 0 ? "ascending" : "descending") : null }, button);
  });
  const count = rowsShown(limit, profiled.findIndex((result) => result.name === view.test && cellOf(result) === view.cell));
  const rows = profiled.slice(0, count).map((result) => element("tr", { className: result.too_slow ? "slower" : "" },
    rowName(result.name, element("a", { href: addressOfResult(result, view) }, shortName(result.name) + methodOf(result))),
    ...columns.slice(1).map(([, [, value, format = String]]) => element("td", {}, value(result) === undefined ? "–" : format(value(result))))));
  const about = view.target === "device" ? "The time of one call on the device." : "The time of one call on the emulator. It is not device latency.";
  drawTable(profiled.length ? about : "No result here was profiled. Run pytest with --profile, or change the filters.", head, rows);
  return [count, profiled.length];
}

// A row for each test and a column for each SoC. Tests that spill come first.
function drawCosts(view, results, limit) {
  const counted = results.filter((result) => result.bytes), socs = socsOf(counted);
  const most = (some, at) => Math.max(...some.map((result) => result.bytes[at] ?? 0));
  const tests = [...group(counted, (result) => result.name)].sort(([, a], [, b]) => most(b, 2) - most(a, 2) || most(b, 1) - most(a, 1));
  const cell = (result) => {
    if (!result) return element("td", {}, "–");
    const [size, traffic, spill] = result.bytes;
    return element("td", {}, element("a", { href: addressOfResult(result, view) }, traffic === null ? "not counted" : byteSize(traffic)),
      element("div", { className: "quiet" }, `file ${byteSize(size)}`), spill > 0 && element("div", { className: "slower" }, `spills ${byteSize(spill)} out of VTCM`));
  };
  const count = rowsShown(limit, tests.findIndex(([name]) => name === view.test));
  const rows = tests.slice(0, count).map(([name, some]) =>
    element("tr", {}, rowName(name, shortName(name) + methodOf(some[0])), ...socs.map((soc) => cell(some.find((result) => result.soc === soc)))));
  const about = "The DDR traffic of one call, as the compiler counts it. A program spills when its tensors do not fit in VTCM, HTP's own memory.";
  drawTable(tests.length ? about : "No result here has a compiled program.", titles("Test", ...socs.map((soc) => `${soc} (${vtcmOf.get(soc)} MB of VTCM)`)), rows);
  return [count, tests.length];
}

function drawFaults(view, results, limit) {
  const met = group(results.flatMap((result) => result.fault_ids.map((id) => [id, result])), ([id]) => id);
  const count = (pairs, ...outcomes) => pairs.filter(([, result]) => outcomes.includes(result.outcome)).length;
  const faults = [...met].sort(([, a], [, b]) => count(b, "failed") - count(a, "failed") || b.length - a.length);
  const rows = faults.slice(0, limit).map(([id, pairs]) => element("tr", {},
    rowName(id, element("a", { href: addressOf({ ...view, view: "", fault: id }) }, id)),
    ...[["failed"], ["xfailed", "refused"], ["passed", "compiled"]].map((outcomes) => element("td", {}, count(pairs, ...outcomes))),
    element("td", { className: "prose" }, data.symptoms[id])));
  drawTable(faults.length ? "The results that met each known fault." : "No result here met a known fault.", titles("Known fault", "Failed", "Expected", "Worked around", "Symptom"), rows);
  return [limit, faults.length];
}
