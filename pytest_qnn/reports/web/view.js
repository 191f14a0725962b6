// What all parts of the page share: elements, the wording of figures, and the view that the address describes.
const LOOKS = {
  passed: ["✓", "pass"],
  xfailed: ["▲", "expected failure"],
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
  const present = children.filter((child) => child || child === 0);
  if (wordsOnly) return properties.className === "term" ? "" : present.join(" ");
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...present);
  return node;
}

// The words that `build` would draw, apart from the explanations of terms. No node is made, which would take long.
let wordsOnly = false;
function wordsOf(build) {
  wordsOnly = true;
  try {
    return build();
  } finally {
    wordsOnly = false;
  }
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
const knownFaultsOf = (result) => [...new Set([...result.fault_ids, ...result.avoided_ids])];
const hasKnownFault = (result) => result.outcome === "xfailed" || result.fault_ids.length + result.avoided_ids.length > 0;
const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const toolchainText = (tools) => Object.entries(tools).map(([name, version]) => `${name === "qnn" ? "QNN" : name} ${version}`).join(", ");

// A tie goes to the even digit, as in the messages that Python has worded.
function rounded(value, digits) {
  const isTie = Math.abs(value * 2 ** (digits + 1)) % 2 === 1;
  return (isTie ? (2 * Math.round((value * 10 ** digits) / 2)) / 10 ** digits : value).toFixed(digits);
}

const milliseconds = (value) => rounded(value, 3);
const percent = (share) => `${rounded(100 * share, 1)}%`;
const decibels = (db) => (typeof db !== "number" ? "–" : db >= 200 ? "exact" : `${rounded(db, 1)} dB`);
const trafficOf = (cost) => (typeof cost?.read_bytes === "number" && typeof cost.write_bytes === "number" ? cost.read_bytes + cost.write_bytes : undefined);

function byteSize(count) {
  const [size, unit] = count >= 1e9 ? [1e9, "GB"] : count >= 1e6 ? [1e6, "MB"] : [1e3, "kB"];
  return `${rounded(count / size, 1)} ${unit}`;
}

function measuredOn({ target, device, thermal, timed_by }) {
  const where = target === "device" ? `on ${device}, thermal ${thermal}` : "on the emulator, not device latency";
  return timed_by ? `${where}; timed by ${timed_by}` : where;
}

// A device's results and the emulator's never share a grid. It starts on a target with failures, if there is one.
const targets = valuesOf(data.results, "target", ["device", "emulator"]);
const failures = data.results.filter((result) => result.outcome === "failed");
const firstTarget = targets.find((target) => failures.some((result) => result.target === target)) ?? targets[0];

const targetIn = (search = "") => search.toLowerCase().split(/[\s,()]+/).find((word) => targets.includes(word));

function readView() {
  const view = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  return { ...view, target: targetIn(view.search) ?? (targets.includes(view.target) ? view.target : firstTarget) };
}

const addressOf = (view) => `#${new URLSearchParams(Object.entries(view).filter(([, value]) => value))}`;

// The same view with a result open. The filters stay, apart from a search for another target.
function addressOfResult(result, view) {
  const search = (targetIn(view.search) ?? result.target) === result.target ? view.search : "";
  return addressOf({ ...view, search, target: result.target, cell: cellOf(result), test: result.name });
}

function linkTo(result, ...content) {
  const link = element("a", { className: "result", title: result.name, href: addressOfResult(result, readView()) }, ...content);
  link.dataset.number = result.number;
  return link;
}

const resultOf = (link) => data.results[link.dataset.number];
const isOpen = (result, view) => result.target === view.target && result.name === view.test && cellOf(result) === view.cell;

// One link with the test's name, and a short one for each other SoC or precision on which the same holds.
function linksTo([first, ...others]) {
  const where = (result, fields) => fields.map((field) => result[field]).filter(Boolean).join(", ");
  const fields = ["soc", "precision", "target"], varying = fields.filter((field) => others.some((other) => other[field] !== first[field]));
  const further = others.flatMap((other, at) => [at ? "; " : ", also on ", linkTo(other, where(other, varying) || where(other, fields))]);
  return [linkTo(first, `${shortName(first.name)} (${where(first, fields)})`), ...further];
}

// The same for results that differ only in their SoC, precision or target.
const moduleOf = (result) => result.model + (result.name.match(/ #\d+$/)?.[0] ?? "");

// Whole pages of rows, as far as the one that is open.
const rowsShown = (limit, open) => Math.max(limit, Math.ceil((open + 1) / PAGE) * PAGE);
