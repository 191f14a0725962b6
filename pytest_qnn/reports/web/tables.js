// The views beside the grid. Each returns how many rows it may show, and how many it has.
const change = (result) => (result.baseline_p50_ms ? result.p50_ms / result.baseline_p50_ms - 1 : undefined);
const LATENCY_COLUMNS = {
  test: ["Test", (result) => shortName(result.name)],
  median: ["Median, ms", (result) => result.p50_ms, milliseconds],
  baseline: ["Baseline, ms", (result) => result.baseline_p50_ms ?? undefined, milliseconds],
  change: ["Change", change, (share) => `${share > 0 ? "+" : ""}${percent(share)}`],
  p90: ["90th percentile, ms", (result) => result.p90_ms, milliseconds],
  soc: ["SoC", (result) => result.soc],
  precision: ["Precision", (result) => result.precision],
  where: ["Measured", measuredOn],
};
const TESTS_OF_A_FAULT = 8;

// In a narrow window a row becomes a block, in which each figure carries its column's title.
function drawTable(about, columns, rows, head = columns.map((title) => element("th", { scope: "col" }, title))) {
  for (const row of rows) for (const cell of row.querySelectorAll("td")) cell.dataset.title = columns[[...row.children].indexOf(cell)];
  byId("legend").textContent = about;
  byId("grid").className = "figures";
  byId("grid").replaceChildren(element("thead", { hidden: !rows.length }, element("tr", {}, ...head)), element("tbody", {}, ...rows));
  [...(rows.at(-1)?.children ?? [])].forEach((cell, at) => head[at].classList.toggle("prose", cell.classList.contains("prose")));
}

const methodOf = (result) => (result.method ? ` (${result.method})` : "");
const aside = (text) => text && element("div", { className: "quiet" }, text);

function drawLatency(view, results, limit) {
  const profiled = results.filter((result) => result.p50_ms !== null);
  const compared = profiled.some((result) => result.baseline_p50_ms), elsewhere = profiled.some((result) => result.device || result.timed_by);
  const columns = Object.entries(LATENCY_COLUMNS).filter(([key]) => ({ baseline: compared, change: compared, where: elsewhere })[key] ?? true);
  const asked = columns.some(([key]) => key === view.sort?.replace("-", ""));
  const sort = asked ? view.sort : compared ? "-change" : "-median";
  const sign = sort.startsWith("-") ? -1 : 1, by = sort.replace("-", ""), valueOf = LATENCY_COLUMNS[by][1];
  profiled.sort((one, other) => {
    const a = valueOf(one), b = valueOf(other);
    return (a === undefined) - (b === undefined) || sign * ((a > b) - (a < b));
  });
  const head = columns.map(([key, [title, , format]]) => {
    const next = (key === by ? sign > 0 : format) ? `-${key}` : key;
    const button = element("button", { id: `sort-${key}`, onclick: () => (go({ sort: next }), byId(`sort-${key}`).focus()) }, title, key === by && (sign > 0 ? " ▲" : " ▼"));
    return element("th", { scope: "col", ariaSort: key === by ? (sign > 0 ? "ascending" : "descending") : null }, button);
  });
  const count = rowsShown(limit, profiled.findIndex((result) => isOpen(result, view)));
  const rows = profiled.slice(0, count).map((result) => element("tr", { className: result.too_slow ? "slower" : "" },
    rowName(result.name, linkTo(result, shortName(result.name) + methodOf(result))),
    ...columns.slice(1).map(([key, [, value, format = String]]) =>
      element("td", { className: key === "where" ? "prose" : "" }, value(result) === undefined ? "–" : format(value(result))))));
  const about = view.target === "device" ? "The time of one call on the device." : "The time of one call on the emulator. It is not device latency.";
  drawTable(profiled.length ? about : "No result here was profiled. Run pytest with --profile, or change the filters.", columns.map(([, [title]]) => title), rows, head);
  return [count, profiled.length];
}

// The figures by which a model's builds are compared. Where `rank` gives a number, the lowest is the best.
const COMPARED = [
  { title: "SQNR against float", show: sqnrOf, rank: ({ accuracy }) => -(accuracy?.sqnr_db ?? NaN) },
  { title: "Task figure", show: taskFiguresOf },
  { title: "File", show: ({ cost }) => [cost && byteSize(cost.size_bytes)], rank: ({ cost }) => cost?.size_bytes },
  { title: "DDR traffic", show: trafficAndSpillOf, rank: ({ cost }) => trafficOf(cost) },
  { title: "Latency", show: latencyOf, rank: deviceLatencyOf },
];

// Neither the emulator's times nor those of two different clocks say which build is faster.
function deviceLatencyOf({ target, p50_ms, timed_by }, rivals) {
  return target === "device" && rivals.every((rival) => rival.p50_ms === null || rival.timed_by === timed_by) ? p50_ms : NaN;
}

function sqnrOf({ accuracy, outputs_only, calls, simulated_calls }) {
  if (typeof accuracy?.sqnr_db !== "number") return [];
  return [decibels(accuracy.sqnr_db), aside(outputs_only && "ops not checked"), aside(simulated_calls && `${simulated_calls} of ${calls} calls simulated`)];
}

function taskFiguresOf({ scores, accuracy }) {
  if (scores) return Object.entries(scores).flatMap(([check, score]) => [score, aside(check)]);
  return typeof accuracy?.top1_agreement === "number" ? [percent(accuracy.top1_agreement), aside("top-1 agreement")] : [];
}

function trafficAndSpillOf({ cost }) {
  if (!cost) return [];
  const spill = cost.spill_bytes > 0 && element("div", { className: "slower" }, `spills ${byteSize(cost.spill_bytes)} out of VTCM`);
  return [trafficOf(cost) === undefined ? "no estimate" : byteSize(trafficOf(cost)), spill];
}

function latencyOf({ p50_ms, device, timed_by }) {
  return p50_ms === null ? [] : [`${milliseconds(p50_ms)} ms`, aside(device), aside(timed_by && `timed by ${timed_by}`)];
}

const comparedFigures = (result) => COMPARED.flatMap(({ show }) => show(result)).filter(Boolean);

// A block for each model, with a row for each precision and SoC. Models that spill come first, then the largest.
function drawComparison(view, results, limit) {
  const ready = withDetails(results, redraw), tried = ready ? results.filter(({ outcome }) => !["skipped", "unsupported"].includes(outcome)) : [];
  const most = (some, figure) => some.reduce((highest, { cost }) => Math.max(highest, figure(cost) ?? 0), 0);
  const models = [...group(tried, (result) => result.model + methodOf(result)).values()]
    .map((some) => ({ some, spill: most(some, (cost) => cost?.spill_bytes), traffic: most(some, trafficOf) }))
    .filter(({ some }) => some.some((result) => result.cost || result.accuracy))
    .sort((a, b) => b.spill - a.spill || b.traffic - a.traffic);
  const count = rowsShown(limit, models.findIndex(({ some }) => some.some((result) => isOpen(result, view))));
  const columns = COMPARED.filter(({ show }) => tried.some((result) => wordsOf(() => show(result).some(Boolean))));
  const onDevice = view.target === "device", titles = columns.map(({ title }) => (title === "Latency" && !onDevice ? "Emulator time" : title));
  const about = `Bold is the best SQNR, file${onDevice ? ", traffic or median latency" : " or traffic"} of a model's passing builds.`
    + (titles.includes("Emulator time") ? " The emulator's time is not device latency." : "");
  const rows = models.slice(0, count).flatMap(({ some }) => modelRows(some, columns));
  byId("searching").hidden = ready;
  drawTable(!ready ? "" : models.length ? about : "No result here has a compiled program.", ["Precision and SoC", ...titles], rows);
  return [count, models.length];
}

function modelRows(results, columns) {
  const socs = socsOf(results), precisions = precisionsOf(results), [first] = results;
  results.sort((a, b) => precisions.indexOf(a.precision) - precisions.indexOf(b.precision) || socs.indexOf(a.soc) - socs.indexOf(b.soc));
  const passing = results.filter((result) => result.outcome === "passed");
  const best = columns.map(({ rank = () => NaN, show }) => {
    const ranked = passing.filter((result) => Number.isFinite(rank(result, passing))).sort((a, b) => rank(a, passing) - rank(b, passing));
    const figures = ranked.map((result) => wordsOf(() => show(result)[0])); // what reads alike is equally good
    return new Set(figures[0] === figures.at(-1) ? [] : ranked.filter((_, at) => figures[at] === figures[0]));
  });
  const row = (result) => element("tr", {},
    element("th", { scope: "row" }, element("div", {}, mark(result.outcome), " ", linkTo(result, `${result.precision} on ${result.soc}${moduleOf(result).slice(result.model.length)}`))),
    ...columns.map(({ show }, at) => element("td", { className: best[at].has(result) ? "best" : "" }, ...show(result))));
  const title = element("th", { colSpan: columns.length + 1, scope: "rowgroup", title: first.model }, shortName(first.model) + methodOf(first));
  return [element("tr", { className: "model" }, title), ...results.map(row)];
}

// How a result met a fault: as a column's number.
const roleOf = (result, id) => (result.avoided_ids.includes(id) && !result.fault_ids.includes(id) ? 2 : result.outcome === "failed" ? 0 : 1);

function drawFaults(view, results, limit) {
  const idsOf = (result) => [...(result.outcome === "xfailed" && !result.fault_ids.length ? [""] : []), ...knownFaultsOf(result)];
  const wanted = (id) => [undefined, ANY_FAULT, id].includes(view.fault);
  const met = group(results.flatMap((result) => idsOf(result).filter(wanted).map((id) => [id, result])), ([id]) => id);
  const faults = [...met].map(([id, pairs]) => {
    const some = pairs.map(([, result]) => result).sort((a, b) => roleOf(a, id) - roleOf(b, id));
    return { id, some, counts: [0, 1, 2].map((role) => some.filter((result) => roleOf(result, id) === role).length) };
  }).sort((a, b) => b.counts[0] - a.counts[0] || b.some.length - a.some.length);
  const rows = faults.slice(0, limit).map(({ id, some, counts }) => {
    const tests = [...group(some, (result) => `${moduleOf(result)} ${result.outcome}`).values()];
    const list = listing(tests, (alike) => element("li", {}, mark(alike[0].outcome), " ", ...linksTo(alike)), TESTS_OF_A_FAULT);
    return element("tr", {},
      rowName(id, id ? element("a", { href: addressOf({ ...view, view: "grid", fault: id }) }, id) : "not in the catalogue"),
      ...counts.map((count) => element("td", {}, count)),
      element("td", { className: "prose" }, id ? data.symptoms[id] : "The test expects a failure that matches no known fault.", list));
  });
  const about = faults.length ? "The results that met each known fault." : "No result here met a known fault.";
  drawTable(about, ["Known fault", "Failed", "Expected", "Worked around", "Symptom and tests"], rows);
  return [limit, faults.length];
}
