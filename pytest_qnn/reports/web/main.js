// The header, the filters, and drawing whatever the address asks for.
const FILTERS = ["search", "target", "outcome", "soc", "precision", "fault"];
const VIEWS = { grid: ["Grid", drawGrid], cost: ["Accuracy and cost", drawComparison], latency: ["Latency", drawLatency], faults: ["Known faults", drawFaults] };
const tabOf = (view) => (Object.hasOwn(VIEWS, view.view) ? view.view : "grid");
const narrow = matchMedia("(max-width: 760px)");
const placeIn = ({ target, cell, test }) => `${target} ${cell} ${test}`;
let seeking = false, drawn = null, opener = null, limit = PAGE;

function go(changes, replace = false) {
  history[replace ? "replaceState" : "pushState"](null, "", addressOf({ ...readView(), ...changes }));
  draw();
}

function draw() {
  const view = readView(), results = chosen(view), { cell, test, ...rest } = view;
  drawControls(rest);
  const asked = JSON.stringify(Object.entries({ ...rest, view: tabOf(view) }).sort()), table = `${asked} ${limit} ${results.length}`;
  const place = placeIn(view), moved = place !== drawn?.place;
  const inForm = byId("filters").contains(document.activeElement), inPanel = byId("details").contains(document.activeElement);
  if (cell && moved && !inPanel) opener = document.activeElement;
  const inTable = () => [...byId("grid").querySelectorAll("[data-cell], a.result")].find((each) => (each.dataset.cell ? each.dataset.cell === cell : isOpen(resultOf(each), view)));
  if (table !== drawn?.table || (cell && !byId("more").hidden && !inTable())) drawTheView(view, results);
  if (asked !== drawn?.asked) byId("scroller").scrollTo(0, 0);
  markCell(view);
  drawDetails(view, results);
  document.body.classList.toggle("open", Boolean(cell));
  document.body.classList.toggle("browsing", isBrowsing(view));
  markLinks(view);
  coverThePage();
  if (moved) byId("details").scrollTop = 0;
  if (cell && (narrow.matches || (!inForm && (inPanel || moved)))) byId("details").focus({ preventScroll: true });
  if (!cell && inPanel) (opener?.isConnected && opener !== document.body ? opener : byId("grid").querySelector("[tabindex='0']"))?.focus({ preventScroll: true });
  if (cell && moved && !narrow.matches) byId("attention").querySelector("li.current")?.scrollIntoView({ block: "nearest" });
  // A result that was opened from elsewhere is brought into sight. A search may find it only once the details are read.
  seeking = Boolean(cell) && (moved || seeking) && !(drawn && (narrow.matches || byId("grid").contains(opener)));
  if (seeking && inTable()) {
    inTable().scrollIntoView({ block: "center", inline: "center" });
    seeking = false;
  }
  drawn = { asked, table, place };
}

// Whether the reader has asked for a view. Until then, a narrow window starts with what needs attention.
const isBrowsing = (view) => ["view", ...FILTERS].some((field) => field !== "target" && view[field]);

function drawControls(view) {
  for (const id of FILTERS) {
    const control = byId(id), value = view[id] ?? "";
    if (control.options && ![...control.options].some((option) => option.value === value)) control.append(new Option(value, value));
    if (control.value !== value) control.value = value;
  }
  for (const link of byId("views").children) {
    link.href = addressOf({ ...view, view: link.dataset.view });
    link.ariaCurrent = link.dataset.view === tabOf(view) ? "page" : null;
  }
}

function drawTheView(view, results) {
  const [count, all] = (results.length ? VIEWS[tabOf(view)][1] : drawNoResult)(view, results, limit);
  Object.assign(byId("more"), { hidden: all <= count, textContent: `Show more (${all - count} rows left)`, onclick: () => ((limit = count + PAGE), draw()) });
}

// Links to results keep the filters of the moment, and those to the open result are marked with their rows.
function markLinks(view) {
  for (const row of document.querySelectorAll(".current")) row.classList.remove("current");
  for (const link of document.querySelectorAll("a.result")) {
    link.href = addressOfResult(resultOf(link), view);
    link.ariaCurrent = isOpen(resultOf(link), view) ? "true" : null;
    if (link.ariaCurrent) for (const row of ["li", "tr"]) link.closest(row)?.classList.add("current");
  }
  byId("grid").querySelector("[aria-pressed]")?.closest("tr").classList.add("current");
}

function redraw() {
  drawn.table = null;
  draw();
}

// At a phone's width the panel hides the page, which must then take no focus.
function coverThePage() {
  for (const part of [document.querySelector("main"), byId("attention")]) part.inert = narrow.matches && !byId("details").hidden;
}

function keepFocusInThePanel(event) {
  const stops = [...byId("details").querySelectorAll("button, summary, a")].filter((each) => each.checkVisibility());
  const at = stops.indexOf(document.activeElement);
  event.preventDefault();
  stops.at(event.shiftKey ? Math.max(at, 0) - 1 : (at + 1) % stops.length).focus();
}

const closeDetails = () => readView().cell && go({ cell: "", test: "" });

function drawHeader() {
  byId("toolchains").textContent = data.toolchains.map(toolchainText).filter(Boolean).join(" | ");
  Object.assign(byId("incomplete"), { hidden: !data.incomplete.length, textContent: `Incomplete run: ${data.incomplete.join(", ")}. Tests that had not ended are missing here.` });
  byId("toolchains").after(...data.columns.runtime[0].filter(Boolean).map((runtime) => element("p", { className: "quiet" }, runtime)));
  const byTarget = group(data.results, (result) => result.target);
  for (const target of targets) {
    const counts = group(byTarget.get(target), (result) => result.outcome);
    const parts = data.outcomes.filter((outcome) => counts.has(outcome)).map((outcome) => `${counts.get(outcome).length} ${LOOKS[outcome][1]}`);
    byId("totals").append(element("p", {}, element("b", {}, `${target}: `), ...parts.flatMap((part, at) => [at > 0 && " · ", element("span", {}, part)])));
  }
  for (const [view, [title]] of Object.entries(VIEWS)) byId("views").appendChild(element("a", {}, title)).dataset.view = view;
  const offer = (id, values, label = String) => byId(id).append(...values.map((value) => new Option(value ? label(value) : "all", value)));
  offer("target", targets, (target) => `${target} (${byTarget.get(target).length})`);
  offer("fault", ["", ANY_FAULT, ...FAULT_IDS]);
  offer("outcome", ["", ...valuesOf(data.results, "outcome", data.outcomes)], (outcome) => LOOKS[outcome][1]);
  offer("soc", ["", ...socsOf(data.results)]);
  offer("precision", ["", ...precisionsOf(data.results).filter(Boolean)]);
}

byId("filters").onsubmit = () => false;
byId("filters").oninput = ({ target }) => {
  limit = PAGE;
  go({ view: tabOf(readView()), [target.id]: target.value }, target.id === "search" && Boolean(readView().search)); // one step for Back, not one for each letter
};
window.addEventListener("keydown", (event) => {
  if (byId("details").hidden) return;
  if (event.key === "Escape") event.preventDefault(), closeDetails(); // a search field would lose its text too
  if (event.key === "Tab" && narrow.matches) keepFocusInThePanel(event);
}, true);
narrow.onchange = coverThePage;
document.addEventListener("DOMContentLoaded", () => (readView().cell || isBrowsing(readView())) && redraw());
window.onpopstate = draw;
drawHeader();
drawAttention();
draw();
