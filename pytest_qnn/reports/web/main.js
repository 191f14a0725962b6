// What needs attention, the filters, and drawing whatever the address asks for.
const FILTERS = ["search", "target", "outcome", "soc", "precision", "fault"];
const VIEWS = { "": ["Grid", drawGrid], latency: ["Latency", drawLatency], cost: ["Cost", drawCosts], faults: ["Known faults", drawFaults] };
const LISTED = 6;
const narrow = matchMedia("(max-width: 760px)");
const placeIn = ({ target, cell, test }) => `${target} ${cell} ${test}`;
let arriving = true, drawn = null, opener = null, limit = PAGE;

function go(changes, replace = false) {
  history[replace ? "replaceState" : "pushState"](null, "", addressOf({ ...readView(), ...changes }));
  draw();
}

function draw() {
  const view = readView(), results = chosen(view), { cell, test, ...rest } = view;
  for (const id of FILTERS) if (byId(id).value !== (view[id] ?? "")) byId(id).value = view[id] ?? "";
  for (const link of byId("views").children) {
    link.href = addressOf({ ...rest, view: link.dataset.view });
    link.ariaCurrent = link.dataset.view === (view.view ?? "") ? "page" : null;
  }
  const table = JSON.stringify([Object.entries(rest).sort(), limit, results.length]), place = placeIn(view), moved = place !== drawn?.place;
  const inForm = byId("filters").contains(document.activeElement), inPanel = byId("details").contains(document.activeElement);
  if (cell && moved && !inPanel) opener = document.activeElement;
  const isInSight = () => [...byId("grid").querySelectorAll("[data-cell], a")].find((each) => each.dataset.cell === cell || each.hash === location.hash);
  if (table !== drawn?.table || (cell && !byId("more").hidden && !isInSight())) {
    const [count, all] = (Object.hasOwn(VIEWS, view.view) ? VIEWS[view.view] : VIEWS[""])[1](view, results, limit);
    Object.assign(byId("more"), { hidden: all <= count, textContent: `Show more (${all - count} rows left)`, onclick: () => ((limit = count + PAGE), draw()) });
  }
  const open = markCell(view);
  drawDetails(view, results);
  document.body.classList.toggle("open", Boolean(cell));
  coverThePage();
  if (moved) byId("details").scrollTop = 0;
  if (cell && (narrow.matches || (!inForm && (inPanel || moved)))) byId("details").focus({ preventScroll: true });
  if (!cell && inPanel) (opener?.isConnected && opener !== document.body ? opener : byId("grid").querySelector("[tabindex='0']"))?.focus({ preventScroll: true });
  const arrivedAt = arriving && cell && (open ?? isInSight()); // a search may find it only once the details are read
  if (arrivedAt) arrivedAt.scrollIntoView({ block: "center", inline: "center" });
  arriving &&= cell && !arrivedAt && (!drawn || !moved);
  drawn = { table, place };
}

function redraw() {
  drawn.table = null;
  draw();
}

// At a phone's width the panel hides the page, which must then take no focus.
const coverThePage = () => (document.querySelector("main").inert = narrow.matches && !byId("details").hidden);

function keepFocusInThePanel(event) {
  const stops = [...byId("details").querySelectorAll("button, summary, a")].filter((each) => each.checkVisibility());
  const at = stops.indexOf(document.activeElement);
  event.preventDefault();
  stops.at(event.shiftKey ? Math.max(at, 0) - 1 : (at + 1) % stops.length).focus();
}

const closeDetails = () => readView().cell && go({ cell: "", test: "" });

// A long list shows its start, so that the next one is still in sight.
function listing(id, title, items, itemOf) {
  const list = element("ul"), more = element("button");
  const extend = (count) => {
    list.append(...items.slice(list.children.length, list.children.length + count).map(itemOf));
    Object.assign(more, { hidden: list.children.length === items.length, textContent: `Show more (${items.length - list.children.length} left)` });
  };
  more.onclick = () => {
    const next = list.children.length;
    extend(PAGE);
    list.children[next].querySelector("a")?.focus();
  };
  extend(LISTED);
  byId(id).hidden = false;
  byId(id).replaceChildren(element("h2", { className: items.length ? "bad" : "" }, title), list, more);
}

function item(result, label, why, href = addressOfResult(result)) {
  const where = [result.soc, result.precision, result.target].filter(Boolean).join(", ");
  return element("li", {}, label, " ", element("a", { href }, `${shortName(result.name)} (${where})`), " ",
    element("span", { className: "quiet" }, why));
}

function drawAttention() {
  listing("failures", failures.length ? `${failures.length} failed` : data.results.length ? "Nothing failed" : "No test has ended", failures, (result) => item(result, mark("failed"), result.why));
  if (data.changes) {
    const keyOf = ({ name, soc, target }) => `${target} ${soc} ${name}`, results = group(data.results, keyOf);
    const counts = [...group(data.changes, (each) => each.kind)].map(([kind, some]) => `${some.length} ${kind}`);
    listing("changes", `Since the earlier run: ${counts.join(", ") || "no change"}`, data.changes, (each) => {
      if (!each.name) return element("li", {}, element("b", {}, each.kind), " ", each.detail);
      const [result] = (results.get(keyOf(each)) ?? []).sort(worstFirst), label = element("b", {}, each.kind);
      return result ? item(result, label, each.detail) : item(each, label, each.detail, addressOf({ target: each.target, search: each.name.split("[")[0] }));
    });
  }
  const differing = data.results.filter((result) => result.difference);
  if (differing.length) listing("differences", `${differing.length} differ between the device and the emulator`, differing, (result) => item(result, mark(result.outcome), result.difference));
}

function drawHeader() {
  byId("toolchains").textContent = data.toolchains.map(toolchainText).filter(Boolean).join(" | ");
  Object.assign(byId("incomplete"), { hidden: !data.incomplete.length, textContent: `Incomplete run: ${data.incomplete.join(", ")}` });
  const byTarget = group(data.results, (result) => result.target);
  for (const target of targets) {
    const counts = group(byTarget.get(target), (result) => result.outcome);
    const parts = data.outcomes.filter((outcome) => counts.has(outcome)).map((outcome) => `${counts.get(outcome).length} ${LOOKS[outcome][1]}`);
    byId("totals").append(line(target, parts.join(" · ")));
  }
  for (const [view, [title]] of Object.entries(VIEWS)) byId("views").appendChild(element("a", {}, title)).dataset.view = view;
  const offer = (id, values, label = String) => byId(id).append(...values.map((value) => new Option(value ? label(value) : "all", value)));
  offer("target", targets, (target) => `${target} (${byTarget.get(target).length})`);
  const outcomes = new Set(data.results.flatMap((result) => [result.outcome, fits(result, ["outcome", ["xfailed"]]) && "xfailed"]));
  offer("fault", ["", ...new Set(data.columns.fault_ids[0].flat().sort())]);
  offer("outcome", ["", ...data.outcomes.filter((outcome) => outcomes.has(outcome))], (outcome) => LOOKS[outcome][1]);
  offer("soc", ["", ...socsOf(data.results)]);
  offer("precision", ["", ...precisionsOf(data.results).filter(Boolean)]);
}

byId("filters").onsubmit = () => false;
byId("filters").oninput = ({ target }) => {
  limit = PAGE;
  go({ [target.id]: target.value }, target.id === "search" && Boolean(readView().search)); // one step for Back, not one for each letter
};
window.addEventListener("keydown", (event) => {
  if (byId("details").hidden) return;
  if (event.key === "Escape") event.preventDefault(), closeDetails(); // a search field would lose its text too
  if (event.key === "Tab" && narrow.matches) keepFocusInThePanel(event);
}, true);
narrow.onchange = coverThePage;
document.addEventListener("DOMContentLoaded", () => (readView().cell || readView().search) && redraw());
window.onpopstate = draw;
drawHeader();
drawAttention();
draw();
