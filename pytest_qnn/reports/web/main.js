// What needs attention, the filters, and drawing whatever the address asks for.
const FILTERS = ["search", "target", "outcome", "soc", "precision"];
const LISTED = 6;
let drawn = null, opener = null, limit = PAGE;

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
  const table = JSON.stringify([Object.entries(rest).sort(), limit]), place = `${view.target} ${cell} ${test}`;
  if (table !== drawn?.table) {
    const left = (view.view === "latency" ? drawLatency : drawGrid)(view, results, limit) - limit;
    Object.assign(byId("more"), { hidden: left <= 0, textContent: `Show more (${left} rows left)` });
  }
  const inForm = byId("filters").contains(document.activeElement), inPanel = byId("details").contains(document.activeElement);
  const open = markCell(view);
  if (cell && place !== drawn?.place && !inPanel) opener = document.activeElement;
  drawDetails(view, results);
  if (cell && !inForm && (inPanel || place !== drawn?.place)) byId("details").focus({ preventScroll: true });
  if (!cell && inPanel) (opener?.isConnected && opener !== document.body ? opener : byId("grid").querySelector("[tabindex='0']"))?.focus();
  if (open && !drawn) open.scrollIntoView({ block: "center", inline: "center" });
  drawn = { table, place };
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
    element("span", { className: "quiet" }, why.split("\n")[0].replace(/^(.{160}).+/, "$1…")));
}

function drawAttention() {
  const why = ({ culprit, faults, message }) => (culprit ? `culprit: ${placeOf(culprit)}${faults ? `; known fault ${faults[0].id}` : ""}` : message);
  listing("failures", failures.length ? `${failures.length} failed` : data.results.length ? "Nothing failed" : "No test has ended", failures, (result) => item(result, mark("failed"), why(result)));
  if (data.changes) {
    const keyOf = ({ name, soc, target }) => `${target} ${soc} ${name}`, results = group(data.results, keyOf);
    const counts = [...group(data.changes, (each) => each.kind)].map(([kind, some]) => `${some.length} ${kind}`);
    listing("changes", `Since the earlier run: ${counts.join(", ") || "no change"}`, data.changes, (each) => {
      const [result] = (results.get(keyOf(each)) ?? []).sort(worstFirst), label = element("b", {}, each.kind);
      return result ? item(result, label, each.detail) : item(each, label, each.detail, addressOf({ target: each.target, search: each.name.split("[")[0] }));
    });
  }
  const differing = data.results.filter((result) => result.emulator_differences);
  if (differing.length) listing("differences", `${differing.length} differ between the device and the emulator`, differing, (result) => item(result, mark(result.outcome), result.emulator_differences[0]));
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
  for (const [view, title] of [["", "Grid"], ["latency", "Latency"]]) byId("views").appendChild(element("a", {}, title)).dataset.view = view;
  const offer = (id, values, label = String) => byId(id).append(...values.map((value) => new Option(value ? label(value) : "all", value)));
  offer("target", targets, (target) => `${target} (${byTarget.get(target).length})`);
  offer("outcome", ["", ...valuesOf(data.results, "outcome", data.outcomes)], (outcome) => LOOKS[outcome][1]);
  offer("soc", ["", ...socsOf(data.results)]);
  offer("precision", ["", ...precisionsOf(data.results).filter(Boolean)]);
}

byId("filters").onsubmit = () => false;
byId("filters").oninput = ({ target }) => {
  limit = PAGE;
  go({ [target.id]: target.value }, target.id === "search" && Boolean(readView().search)); // one step for Back, not one for each letter
};
byId("more").onclick = () => { limit += PAGE; draw(); };
document.onkeydown = (event) => { if (event.key === "Escape") closeDetails(); };
window.onpopstate = draw;
drawHeader();
drawAttention();
draw();
