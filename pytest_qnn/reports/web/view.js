// The view that the address describes, and the results that it leaves.
const LOOKS = {
  passed: ["✓", "pass"],
  xfailed: ["▲", "known fault"],
  failed: ["✗", "fail"],
  unsupported: ["–", "unsupported"],
  refused: ["⊘", "refused by design"],
  compiled: ["c", "compiled, not run"],
  skipped: ["·", "not run"],
  filtered: ["/", "filtered out"],
};
const PAGE = 250;
const htpOf = new Map(data.socs), vtcmOf = new Map(data.socs.map(([soc, , megabytes]) => [soc, megabytes]));
const byId = (id) => document.getElementById(id);

// Strings become text nodes, so nothing from a test is ever parsed as HTML.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child || child === 0));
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
const rowName = (title, content) => element("th", { scope: "row", title }, element("div", {}, content));
const shortName = (name) => name.slice(name.indexOf("::") + 2 * name.includes("::"));
const cellOf = (result) => [result.soc, result.precision, result.heading].join(" ");
const worstFirst = (a, b) => data.outcomes.indexOf(a.outcome) - data.outcomes.indexOf(b.outcome);
const byteSize = (count) => (count >= 1e9 ? `${(count / 1e9).toFixed(1)} GB` : count >= 1e6 ? `${(count / 1e6).toFixed(1)} MB` : `${(count / 1e3).toFixed(1)} kB`);
const toolchainText = (tools) => Object.entries(tools).map(([name, version]) => `${name === "qnn" ? "QNN" : name} ${version}`).join(", ");

// A device's results and the emulator's never share a grid. It starts on a target with failures, if there is one.
const targets = valuesOf(data.results, "target", ["device", "emulator"]);
const failures = data.results.filter((result) => result.outcome === "failed");
const firstTarget = targets.find((target) => failures.some((result) => result.target === target)) ?? targets[0];

function readView() {
  const view = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const searched = (view.search ?? "").toLowerCase().split(/[\s,]+/).find((word) => targets.includes(word));
  return { ...view, target: searched ?? (targets.includes(view.target) ? view.target : firstTarget) };
}

const addressOf = (view) => `#${new URLSearchParams(Object.entries(view).filter(([, value]) => value))}`;
const addressOfResult = (result, view = {}) => addressOf({ ...view, target: result.target, cell: cellOf(result), test: result.name });

// A word that names a SoC, a precision or an outcome means just that: "fp16" does not find fp16a8w.
const FACETS = new Map([
  ...data.socs.map(([soc]) => [soc.toLowerCase(), ["soc", soc]]),
  ...data.socs.map(([, htp]) => [`v${htp}`, ["soc", ...data.socs.filter((each) => each[1] === htp).map(([soc]) => soc)]]),
  ...data.precisions.map((precision) => [precision, ["precision", precision]]),
  ...data.outcomes.map((outcome) => [outcome, ["outcome", outcome]]),
  ...targets.map((target) => [target, ["target", target]]),
  ...Object.entries({
    failed: "fail fails failing failure failures", passed: "pass passes passing", skipped: "skip skips not-run",
    xfailed: "xfail known-fault known-faults",
  }).flatMap(([outcome, words]) => words.split(" ").map((word) => [word, ["outcome", outcome]])),
]);

// For each field, the values that the filters leave; and the other words of the search.
function wishesOf(view) {
  const searched = {}, words = [];
  for (const word of (view.search ?? "").toLowerCase().replace(/\b(known|not) +(faults?|run)\b/g, "$1-$2").split(/[\s,]+/).filter(Boolean)) {
    const [field, ...values] = FACETS.get(word) ?? [];
    if (field) searched[field] = [...(searched[field] ?? []), ...values];
    else words.push(word);
  }
  const selected = ["target", "soc", "precision", "outcome", "fault"].filter((field) => view[field]).map((field) => [field, [view[field]]]);
  return { allowed: [...Object.entries(searched), ...selected], words };
}

// A test that failed with a catalogued fault is a known fault too.
function fits(result, [field, values]) {
  if (field === "fault") return result.fault_ids.includes(values[0]);
  const known = field === "outcome" && values.includes("xfailed") && result.outcome === "failed" && result.fault_ids.length > 0;
  return known || values.includes(result[field]);
}

function textOf(result) {
  const { heading, name, soc, precision, device, outcome, fault_ids, why, message, ops, notes, workarounds, check, stage, culprit } = result;
  const symptoms = fault_ids.map((id) => data.symptoms[id]);
  const parts = [heading, name, soc, precision, device, LOOKS[outcome][1], fault_ids, symptoms, why, message, ops, notes, workarounds, check, stage, culprit?.reason];
  return (result.text ??= parts.flat().join(" ").toLowerCase());
}

function chosen(view) {
  const { allowed, words } = wishesOf(view), fitting = data.results.filter((result) => allowed.every((wish) => fits(result, wish)));
  const whole = !words.length || withDetails(fitting, redraw);
  byId("searching").hidden = whole;
  return fitting.filter((result) => words.every((word) => textOf(result).includes(word)));
}

// Whole pages of rows, as far as the one that is open.
const rowsShown = (limit, open) => Math.max(limit, Math.ceil((open + 1) / PAGE) * PAGE);
