// The profiled results as a table that sorts by any column.
const change = (result) => (result.baseline_p50_ms ? result.profile.p50_ms / result.baseline_p50_ms - 1 : undefined);
const milliseconds = (value) => value.toFixed(3);
const COLUMNS = {
  test: ["Test", (result) => shortName(result.name)],
  median: ["Median, ms", (result) => result.profile.p50_ms, milliseconds],
  baseline: ["Baseline, ms", (result) => result.baseline_p50_ms ?? undefined, milliseconds],
  change: ["Change", change, (share) => `${share > 0 ? "+" : ""}${(100 * share).toFixed(1)}%`],
  p90: ["90th percentile, ms", (result) => result.profile.p90_ms, milliseconds],
  soc: ["SoC", (result) => result.soc],
  precision: ["Precision", (result) => result.precision],
  where: ["Measured on", ({ profile }) => (profile.device ? `${profile.device} (thermal ${profile.thermal})` : "emulator")],
};

function drawLatency(view, results, limit) {
  const profiled = results.filter((result) => result.profile);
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
  const rows = profiled.slice(0, limit).map((result) => element("tr", { className: result.stage === "profile" ? "slower" : "" },
    element("th", { scope: "row", title: result.name }, element("a", { href: addressOfResult(result, view) }, shortName(result.name))),
    ...columns.slice(1).map(([, [, value, format = String]]) => element("td", {}, value(result) === undefined ? "–" : format(value(result))))));
  const about = view.target === "device" ? "The time of one call on the device." : "The time of one call on the emulator. It is not device latency.";
  byId("legend").textContent = profiled.length ? about : "No result here was profiled. Run pytest with --profile, or change the filters.";
  byId("grid").className = "latency";
  byId("grid").replaceChildren(element("thead", { hidden: !profiled.length }, element("tr", {}, ...head)), element("tbody", {}, ...rows));
  return profiled.length;
}
