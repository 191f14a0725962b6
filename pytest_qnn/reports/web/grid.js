// Ops and models by SoC and precision. The grid is one stop for Tab, and the arrow keys move within it.
function drawGrid(view, results, limit) {
  const ofTarget = data.results.filter((result) => result.target === view.target);
  const headings = [...new Set(results.map((result) => result.heading))].sort();
  const { selected, named } = wishesOf(view);
  const columns = [...selected, ...named].filter(([field]) => ["soc", "precision"].includes(field)), wanted = new Set(headings), left = new Set(results);
  const near = ofTarget.filter((result) => left.has(result) || (wanted.has(result.heading) && columns.every((wish) => fits(result, wish))));
  const socs = socsOf(near), precisions = precisionsOf(near);
  const shown = group(results, cellOf), present = new Set(near.map(cellOf));
  drawLegend(shown, present, headings.length * socs.length * precisions.length);
  const count = rowsShown(limit, headings.indexOf(near.find((result) => cellOf(result) === view.cell)?.heading));
  const first = (index) => (index === 0 ? "first" : "");
  const head = element("thead", { className: precisions.length > 3 ? "crowded" : "" },
    element("tr", {}, element("td"), ...socs.map((soc) =>
      element("th", { colSpan: precisions.length, className: "first", scope: "colgroup" }, htpOf.has(soc) ? `${soc} (v${htpOf.get(soc)})` : soc))),
    element("tr", {}, element("th", {}, "op or model"), ...socs.flatMap(() =>
      precisions.map((precision, index) => element("th", { className: first(index), scope: "col" }, precision || "other")))),
  );
  const rows = headings.slice(0, count).map((heading) =>
    element("tr", {}, rowName(heading, heading), ...socs.flatMap((soc) => precisions.map((precision, index) => {
      const key = cellOf({ soc, precision, heading });
      return element("td", { className: first(index) }, shown.has(key) ? cell(shown.get(key)) : mark(present.has(key) ? "filtered" : "skipped"));
    }))));
  byId("grid").className = "matrix";
  byId("grid").replaceChildren(head, element("tbody", {}, ...rows));
  return [count, headings.length];
}

// It counts cells, each by the sign that it shows.
function drawLegend(shown, present, all) {
  const worst = [...shown.values()].map((results) => results.sort(worstFirst)[0].outcome);
  const counts = { skipped: all - present.size, filtered: present.size - shown.size };
  for (const outcome of worst) counts[outcome] = (counts[outcome] ?? 0) + 1;
  const partial = [...shown.values()].filter(isPartial).length, known = [...shown.values()].filter((results) => results.some(hasKnownFault)).length;
  byId("legend").replaceChildren(
    element("span", {}, "Cells, each by its worst result:"),
    ...Object.keys(LOOKS).filter((outcome) => ["passed", "failed"].includes(outcome) || counts[outcome]).map((outcome) =>
      element("span", {}, mark(outcome), ` ${LOOKS[outcome][1]}: ${counts[outcome] ?? 0}`)),
    known ? element("span", {}, `with a known fault: ${known}`) : "",
    partial ? element("span", {}, `* only the outputs were checked: ${partial}`) : "",
  );
}

const isPartial = (sorted) => sorted[0].outcome === "passed" && sorted.some((result) => result.outputs_only);

function cell(results) {
  const { outcome } = results.sort(worstFirst)[0];
  const alike = results.filter((result) => result.outcome === outcome).length;
  const partial = isPartial(results);
  const title = `${titleOf(results[0])}: ${LOOKS[outcome][1]} in ${alike} of ${results.length}${partial ? "; only the outputs were checked" : ""}`;
  const share = alike < results.length && element("small", {}, `${alike}/${results.length}`);
  const button = element("button", { className: `mark ${outcome}`, title, ariaLabel: title, tabIndex: -1 }, LOOKS[outcome][0], partial && "*", share);
  button.dataset.cell = cellOf(results[0]);
  button.onclick = () => go({ cell: button.dataset.cell, test: results[0].name });
  return button;
}

// Marks the open cell, and makes it, or else the first, the grid's stop for Tab.
function markCell(view) {
  const buttons = [...byId("grid").querySelectorAll("button.mark")];
  const open = buttons.find((button) => button.dataset.cell === view.cell);
  byId("grid").querySelector("[aria-pressed]")?.removeAttribute("aria-pressed");
  if (open) open.ariaPressed = "true";
  makeTabStop(open ?? byId("grid").querySelector("button.mark[tabindex='0']") ?? buttons[0]);
}

function makeTabStop(button) {
  for (const other of byId("grid").querySelectorAll("button.mark[tabindex='0']")) other.tabIndex = -1;
  if (button) button.tabIndex = 0;
}

byId("grid").onkeydown = (event) => {
  const [down, right] = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key] ?? [];
  if (down === undefined || event.altKey || !event.target.dataset.cell) return;
  event.preventDefault();
  const rows = byId("grid").rows, from = event.target.parentElement;
  for (let row = from.parentElement.rowIndex + down, column = from.cellIndex + right; rows[row]?.cells[column]; row += down, column += right) {
    // A row may have nothing in this column, and must still be reachable.
    const distance = (button) => Math.abs(button.parentElement.cellIndex - column);
    const [next] = [...(down ? rows[row] : rows[row].cells[column]).querySelectorAll("button.mark")].sort((a, b) => distance(a) - distance(b));
    if (next) return makeTabStop(next), next.focus();
  }
};
