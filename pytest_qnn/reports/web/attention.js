// What needs attention: the changes since an earlier run, then the other failures. Each result is listed once.
const LISTED = 6, LISTED_OF_A_KIND = 2;

// A long list shows its start, so that the next one is still in sight.
function listing(items, itemOf, atFirst = LISTED) {
  const list = element("ul", {}), more = element("button", {});
  const extend = (count) => {
    list.append(...items.slice(list.children.length, list.children.length + count).map(itemOf));
    Object.assign(more, { hidden: list.children.length === items.length, textContent: `Show more (${items.length - list.children.length} left)` });
  };
  more.onclick = () => {
    const next = list.children.length;
    extend(PAGE);
    list.children[next].querySelector("a")?.focus();
  };
  extend(atFirst);
  return element("div", {}, list, more);
}

const item = (label, names, why) => element("li", {}, label, " ", ...names, element("div", { className: "quiet" }, why));

// Results of one module of which the same is said share a line.
function resultListing(results, whyOf) {
  const alike = [...group(results, (result) => `${moduleOf(result)} ${whyOf(result)}`).values()];
  return listing(alike, (some) => item(mark(some[0].outcome), linksTo(some), whyOf(some[0])));
}

function changeListing(changes) {
  const alike = [...group(changes, ({ result, name, soc, detail }) => `${result ? moduleOf(result) : name + soc} ${detail}`).values()];
  return listing(alike, (some) => {
    const [{ kind, name, soc, target, detail, result }] = some;
    const names = result ? linksTo(some.map((change) => change.result)) : [`${shortName(name)} (${soc}, ${target})`];
    return item(element("b", {}, kind), names, detail);
  }, LISTED_OF_A_KIND);
}

function fill(id, title, isBad, ...content) {
  byId(id).hidden = false;
  byId(id).replaceChildren(element("h2", { className: isBad ? "bad" : "" }, title), ...content);
}

function drawChanges() {
  const kinds = group(data.changes.filter((change) => change.name), (change) => change.kind), gaps = data.changes.filter((change) => !change.name);
  const counts = [...kinds].map(([kind, some]) => `${some.length} ${kind}`).join(", ");
  fill("changes", `Since the earlier run: ${counts || (gaps.length ? "not all was compared" : "no change")}`, false,
    ...gaps.map((gap) => element("p", { className: "slower" }, `Not compared: ${gap.detail}`)), ...[...kinds.values()].map(changeListing));
}

function failuresTitle(others) {
  if (!failures.length) return !data.results.length ? "No test has ended" : data.incomplete.length ? "Nothing failed in the tests that ended" : "Nothing failed";
  if (!data.compared) return `${failures.length} failed`;
  return `${failures.length} failed, ${others.length ? `${others.length} of them in both runs` : "all listed above"}`;
}

function drawAttention() {
  const others = data.other_failures.map((number) => data.results[number]), differing = data.results.filter((result) => result.difference);
  if (data.compared) drawChanges();
  fill("failures", failuresTitle(others), failures.length > 0, resultListing(others, (result) => result.summary));
  if (differing.length) fill("differences", `${differing.length} differ from the local emulator`, true, resultListing(differing, (result) => result.difference));
  if (!failures.length && !differing.length && !data.changes.length) { // with no list, the table can have the room
    document.querySelector("header").append(...byId("attention").children);
    byId("attention").hidden = true;
  }
}
