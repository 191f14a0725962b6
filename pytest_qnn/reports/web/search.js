// The results that the filters and the search leave.
const ANY_FAULT = "any";
const FAULT_IDS = [...new Set([...data.columns.fault_ids[0], ...data.columns.avoided_ids[0]].flat())].sort();

// A word that names a SoC, a precision or an outcome means just that: "fp16" does not find fp16a8w.
const FACETS = new Map([
  ...data.socs.map(([soc]) => [soc.toLowerCase(), ["soc", soc]]),
  ...data.socs.map(([, htp]) => [`v${htp}`, ["soc", ...data.socs.filter((each) => each[1] === htp).map(([soc]) => soc)]]),
  ...data.precisions.map((precision) => [precision, ["precision", precision]]),
  ...data.outcomes.map((outcome) => [outcome, ["outcome", outcome]]),
  ...targets.map((target) => [target, ["target", target]]),
  ...["known-fault", "known-faults"].map((word) => [word, ["fault", ANY_FAULT]]),
  ...Object.entries({
    failed: "fail fails failing failure failures", passed: "pass passes passing", skipped: "skip skips not-run",
    xfailed: "xfail expected-failure expected-failures",
  }).flatMap(([outcome, words]) => words.split(" ").map((word) => [word, ["outcome", outcome]])),
]);

// Text as it is searched: in lower case, and with one space for the punctuation between words.
const searchable = (text) => text.toLowerCase().replace(/(?:[\s,;()]|[:.](?=\s|$))+/g, " ").trim();

// For each field, the values that the filters leave; the other words of the search; and the search as one phrase.
function wishesOf(view) {
  // In pytest's summary, a test's id is followed by the start of its message.
  const phrase = searchable((view.search ?? "").replace(/(::.*?) - .*/, "$1")), searched = {}, words = [];
  for (const word of phrase.replace(/\b(known(?= faults?\b)|not(?= run\b)|expected(?= failures?\b)) /g, "$1-").split(" ").filter(Boolean)) {
    const [field, ...values] = FACETS.get(word) ?? [];
    if (field) searched[field] = [...(searched[field] ?? []), ...values];
    else words.push(word);
  }
  const selected = ["target", "soc", "precision", "outcome", "fault"].filter((field) => view[field]).map((field) => [field, [view[field]]]);
  return { selected, named: Object.entries(searched), words, phrase };
}

function fits(result, [field, values]) {
  if (field !== "fault") return values.includes(result[field]);
  return values[0] === ANY_FAULT ? hasKnownFault(result) : knownFaultsOf(result).includes(values[0]);
}

// All that the page shows of a result. Most of it is taken from its panel, so that the two cannot drift apart.
function textOf(result) {
  if (!result.text) {
    const { heading, name, soc, precision, target, outcome, summary } = result;
    const faults = knownFaultsOf(result).flatMap((id) => [id, data.symptoms[id]]);
    const parts = [heading, name, soc, precision, target, LOOKS[outcome][1], summary, faults, wordsOf(() => details(result)), wordsOf(() => comparedFigures(result).join(" "))];
    result.text = searchable(parts.flat().join(" "));
  }
  return result.text;
}

// A phrase that was copied from the page is found even if one of its words names an outcome, as in "the test passes".
function chosen(view) {
  const { selected, named, words, phrase } = wishesOf(view), isNamed = (result) => named.every((wish) => fits(result, wish));
  const fitting = data.results.filter((result) => selected.every((wish) => fits(result, wish)));
  const ready = !words.length || withDetails(fitting, redraw);
  byId("searching").hidden = ready;
  if (!ready) return [];
  if (!words.length) return fitting.filter(isNamed);
  return fitting.filter((result) => (isNamed(result) ? words : [phrase]).every((word) => textOf(result).includes(word)));
}

// Says why the view is empty, and leads on from there.
function drawNoResult(view) {
  const nouns = { fault: "known fault", soc: "SoC", precision: "precision", outcome: "outcome" };
  const lacking = wishesOf(view).selected.find((wish) => nouns[wish[0]] && !data.results.some((result) => fits(result, wish)));
  const others = targets.filter((target) => target !== view.target && !targetIn(view.search));
  const elsewhere = others.map((target) => [target, chosen({ ...view, target }).length]).filter(([, count]) => count);
  const why = lacking ? `No result of this run has the ${nouns[lacking[0]]} "${lacking[1][0]}".` : `No result matches on the target "${view.target}".`;
  const links = [
    ...elsewhere.map(([target, count]) => element("a", { href: addressOf({ ...view, target }) }, `Show ${plural(count, "result")} on "${target}"`)),
    element("a", { href: addressOf({ view: tabOf(view), target: view.target }) }, "Clear the filters"),
  ];
  const told = data.results.length > 0 && byId("searching").hidden;
  byId("legend").replaceChildren();
  byId("grid").replaceChildren(told ? element("caption", {}, ...[why, ...links].map((each) => element("p", {}, each))) : "");
  return [0, 0];
}
