// The panel that shows one cell's tests.
const SQNR = "SQNR is signal power over error power. 20 dB is an error of a tenth and 40 dB of a hundredth, so more is better.";
const NONE_OPEN = "-";
const line = (label, text) => (text || text === 0) && element("p", {}, element("b", {}, `${label}: `), String(text));
const term = (text) => element("p", { className: "term" }, text);
const placeOf = ({ op, module, location }) => op + (module ? ` in ${module}` : "") + (location ? ` at ${location}` : "");

const bar = (share, className = "") => element("div", { className: `bar ${className}`, style: `width: ${100 * share}%` });
const CYCLES = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

// A test that the address names is shown whatever the filters are.
function drawDetails(view, results) {
  const panel = byId("details");
  panel.hidden = !view.cell;
  if (!view.cell) return panel.replaceChildren();
  const inCell = (result) => result.target === view.target && cellOf(result) === view.cell;
  const all = data.results.filter(inCell), left = new Set(results.filter(inCell));
  const shown = all.filter((result) => left.has(result) || result.name === view.test).sort(worstFirst);
  const open = view.test === NONE_OPEN ? null : shown.find((result) => result.name === view.test) ?? shown[0];
  const hidden = all.length - left.size;
  panel.replaceChildren(
    element("button", { id: "close", title: "Escape closes it too", onclick: closeDetails }, "Close"),
    element("h2", {}, all.length ? titleOf(all[0]) : "This run has no such result."),
    hidden ? element("p", { className: "quiet" }, `The filters hide ${hidden} of this cell's ${all.length} results.`) : "",
    ...(withDetails(shown, redraw) ? shown.map((result) => details(result, result === open)) : [term("Loading the details…")]),
  );
}

// One test is open at a time, and the address says which.
function toggle(event, result) {
  event.preventDefault();
  const own = event.currentTarget.parentElement, opening = !own.open;
  for (const each of byId("details").querySelectorAll(":scope > details")) each.open = opening && each === own;
  if (opening) own.scrollIntoView({ block: "nearest" });
  history.replaceState(null, "", addressOf({ ...readView(), test: opening ? result.name : NONE_OPEN }));
  drawn.place = placeIn(readView());
  markLinks(readView());
}

const titleOf = ({ heading, precision, soc, target }) => `${heading}, ${precision || "other"}, ${soc}, ${target}`;

function details(result, open) {
  const message = result.message && element("pre", {}, result.message), isFailure = ["failed", "xfailed"].includes(result.outcome);
  return element("details", { open },
    element("summary", { title: result.name, onclick: (event) => toggle(event, result) }, mark(result.outcome), ` ${shortName(result.name)}`),
    ...(result.changes ?? []).map(({ kind, detail }) => element("div", { className: "change" }, line(`Since the earlier run, ${kind}`, detail))),
    result.culprit ? culprit(result.culprit, result.stage) : message,
    ...[...group(result.faults ?? [], (each) => each.id).values()].map(([first]) => fault(first)),
    result.culprit && result.next_steps && element("div", { className: "box advice" }, element("b", {}, "What to do"), element("pre", {}, result.next_steps)),
    result.layers?.length > 1 && errorByLayer(result.layers),
    result.rerun && isFailure && rerun(result.rerun),
    result.culprit && element("details", {}, element("summary", {}, "The whole message"), message),
    result.accuracy && accuracy(result.accuracy),
    ...Object.entries(result.scores ?? {}).map(([check, score]) => line("Task figure", `${score} for ${check}`)),
    line("Failing stage", result.stage),
    line("Check", result.check),
    ...(result.notes ?? []).map((note) => line("Note", note)),
    ...(result.workarounds ?? []).map((text) => line("Rewritten", text)),
    ...(result.emulator_differences ?? []).map((text) => line("Against the emulator", text)),
    line("Ops", result.ops?.join(", ")),
    line("Partitions (pieces that run on HTP)", result.partitions),
    line("Device", result.device),
    line("Runtime", result.runtime),
    line("Saved as", result.saved),
    line("Toolchain", data.toolchains.length > 1 && toolchainText(result.toolchain)),
    result.cost && cost(result.cost, result.soc),
    result.profile && profile(result),
    line("Baseline", result.baseline),
    result.rerun && !isFailure && rerun(result.rerun),
  );
}

function culprit(op, stage) {
  const lines = stage === "partition" ? [line("Did not reach HTP", placeOf(op)), line("QNN's reason", op.reason)] : [line("Culprit", placeOf(op)), element("p", {}, op.reason)];
  return element("div", { className: "box" }, ...lines, op.shapes && element("p", { className: "quiet" }, op.shapes));
}

function fault({ id, symptom, workaround, rewritable, seen_in, limit }) {
  const advice = workaround.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));
  return element("div", { className: "box fault" },
    line(seen_in ? `Seen in ${seen_in}: ${id}` : `Known ${limit ? "limit" : "fault"} ${id}`, symptom),
    element("p", {}, element("b", {}, "Work-around: "), ...advice, rewritable && "; or pass ", rewritable && element("code", {}, "workarounds=True")));
}

function errorByLayer(layers) {
  const share = (db) => (typeof db === "number" ? Math.min(1, Math.max(0, 1 - db / 70)) : 0);
  const rows = layers.flatMap((layer) => {
    const className = layer.error ? "wrong" : "";
    return [
      element("span", { className, title: placeOf(layer) }, `${layer.module || layer.location.split("/").at(-1)} (${layer.op.split(".").at(-2) ?? layer.op})`),
      element("span", {}, bar(share(layer.sqnr_db), "own"), bar(share(layer.sqnr_so_far_db))),
      element("span", { className }, `${decibels(layer.sqnr_db)} / ${decibels(layer.sqnr_so_far_db)}`),
    ];
  });
  return element("div", {}, element("h3", {}, "Error by layer"),
    term(`A longer bar is a larger error. The upper, orange bar and the first figure are the op's own, given the same inputs; the lower ones are the error so far, against float. ${SQNR}`),
    element("div", { className: "chart layers" }, ...rows));
}

function rerun(command) {
  const text = element("pre", { className: "command" }, command);
  const copy = async ({ target: button }) => {
    getSelection().selectAllChildren(text);
    try {
      await navigator.clipboard.writeText(command);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Press Ctrl+C"; // a page that is served over plain HTTP may not write to the clipboard
    }
  };
  return element("div", {}, element("h3", {}, "Run it again"),
    element("div", { className: "rerun" }, text, element("button", { ariaLive: "polite", onclick: copy }, "Copy")));
}

function accuracy({ sqnr_db, backend_sqnr_db, quantization_sqnr_db, top1_agreement }) {
  const figures = [["HTP against float", sqnr_db], ["HTP against the fake-quantized model", backend_sqnr_db], ["that model against float", quantization_sqnr_db]]
    .filter(([, db]) => typeof db === "number").map(([name, db]) => `${name} ${decibels(db)}`);
  const fake = figures.length > 1 ? " The fake-quantized model is yours with the rounding of quantization, run in PyTorch." : "";
  return figures.length > 0 && element("div", {}, line("SQNR", figures.join("; ")), term(SQNR + fake),
    typeof top1_agreement === "number" && line("Top-1 agreement", `the target picks float's top class at ${percent(top1_agreement)} of the positions`));
}

function cost(counts, soc) {
  const { size_bytes, read_bytes, write_bytes, spill_bytes } = counts, traffic = trafficOf(counts);
  return element("div", {}, line("File", byteSize(size_bytes)),
    traffic !== undefined && line("DDR traffic in one call", `${byteSize(traffic)} (${byteSize(read_bytes)} read and ${byteSize(write_bytes)} written), as the compiler estimates it`),
    spill_bytes > 0 && element("p", { className: "slower" }, `On ${soc}, it does not fit in the ${vtcmOf.get(soc)} MB of VTCM, so each call spills ${byteSize(spill_bytes)} to DDR.`));
}

// Results of earlier releases have only QNN's own names for their ops.
function profile(result) {
  const slowest = result.slowest_ops ?? result.profile.op_cycles, device = result.target === "device";
  const parts = Object.entries(slowest).filter(([, cycles]) => cycles).sort(([, a], [, b]) => b - a).slice(0, 20);
  const bars = parts.flatMap(([name, cycles]) =>
    [element("span", {}, name), element("span", {}, bar(cycles / parts[0][1])), element("span", {}, CYCLES.format(cycles))]);
  return element("div", {},
    line("Latency", `median ${milliseconds(result.p50_ms)} ms, 90th percentile ${milliseconds(result.p90_ms)} ms (${measuredOn(result)})`),
    parts.length > 0 && element("h3", {}, `The slowest ops, in ${device ? "cycles" : "host time"}`),
    parts.length > 0 && !device && term("QNN calls these cycles. On the emulator they measure the host's time, and say little about a device."),
    element("div", { className: "chart time" }, ...bars));
}
