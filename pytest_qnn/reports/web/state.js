// The data, and the view that the address describes.
const data = JSON.parse(document.getElementById("data").textContent);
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
const htpOf = new Map(data.socs);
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
const shortName = (name) => name.slice(name.indexOf("::") + 2 * name.includes("::"));
const cellOf = (result) => [result.soc, result.precision, result.heading].join(" ");
const worstFirst = (a, b) => data.outcomes.indexOf(a.outcome) - data.outcomes.indexOf(b.outcome);
const toolchainText = (tools) => Object.entries(tools).map(([name, version]) => `${name === "qnn" ? "QNN" : name} ${version}`).join(", ");

// A device's results and the emulator's never share a grid. It starts on a target with failures, if there is one.
const targets = valuesOf(data.results, "target", ["device", "emulator"]);
const failures = data.results.filter((result) => result.outcome === "failed");
const firstTarget = targets.find((target) => failures.some((result) => result.target === target)) ?? targets[0];

function readView() {
  const view = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  return { ...view, target: targets.includes(view.target) ? view.target : firstTarget };
}

const addressOf = (view) => `#${new URLSearchParams(Object.entries(view).filter(([, value]) => value))}`;
const addressOfResult = (result, view = {}) => addressOf({ ...view, target: result.target, cell: cellOf(result), test: result.name });

// A word that names a SoC, a precision or an outcome means just that: "fp16" does not find fp16a8w.
const FACETS = new Map([
  ...data.socs.map(([soc]) => [soc.toLowerCase(), ["soc", soc]]),
  ...data.socs.map(([, htp]) => [`v${htp}`, ["soc", ...data.socs.filter((each) => each[1] === htp).map(([soc]) => soc)]]),
  ...data.precisions.map((precision) => [precision, ["precision", precision]]),
  ...data.outcomes.map((outcome) => [outcome, ["outcome", outcome]]),
  ...Object.entries({ fail: "failed", failure: "failed", pass: "passed", xfail: "xfailed", "known-fault": "xfailed", skip: "skipped", "not-run": "skipped" })
    .map(([word, outcome]) => [word, ["outcome", outcome]]),
]);

// For each field, the values that the filters leave; and the other words of the search.
function wishesOf(view) {
  const allowed = {}, words = [];
  for (const word of (view.search ?? "").toLowerCase().replace(/\b(known|not) +(fault|run)\b/g, "$1-$2").split(/[\s,]+/).filter(Boolean)) {
    const [field, ...values] = FACETS.get(word) ?? [];
    if (field) allowed[field] = [...(allowed[field] ?? []), ...values];
    else words.push(word);
  }
  for (const field of ["target", "soc", "precision", "outcome"]) {
    if (view[field]) allowed[field] = (allowed[field] ?? [view[field]]).filter((value) => value === view[field]);
  }
  return { allowed, words };
}

function chosen(view) {
  const { allowed, words } = wishesOf(view), fields = Object.entries(allowed);
  const text = (result) => (result.text ??= [result.heading, result.name, result.message, ...result.ops, ...(result.notes ?? [])].join(" ").toLowerCase());
  return data.results.filter((result) => fields.every(([field, values]) => values.includes(result[field])) && words.every((word) => text(result).includes(word)));
}
