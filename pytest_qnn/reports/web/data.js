// The results. Each has what the tables need from the start, and gets its details when they are asked for.
const data = JSON.parse(document.getElementById("data").textContent);
data.results = data.columns.name[1].map((_, number) => ({ number }));
for (const [field, [values, numbers]] of Object.entries(data.columns)) {
  numbers.forEach((at, number) => (data.results[number][field] = values[at]));
}
for (const change of data.changes) {
  change.result = data.results[change.result];
  if (change.result) (change.result.changes ??= []).push(change);
}
data.toolchains = data.columns.toolchain[0];
const chunks = new Map(); // by number: whether it has been read

// Whether these results have their details. If some are still to be unpacked, `then` is called when they have.
function withDetails(results, then) {
  const wanted = [...new Set(results.map(({ number }) => Math.floor(number / data.chunk)))];
  const keep = (chunk, details) => {
    details.forEach((each, at) => Object.assign(data.results[chunk * data.chunk + at], each));
    chunks.set(chunk, true);
  };
  const unpacking = [];
  for (const chunk of wanted.filter((each) => !chunks.has(each))) {
    const script = document.querySelectorAll("script.details")[chunk];
    if (!script || document.readyState === "loading") continue; // the page is drawn again once it has loaded
    if (script.type === "application/json") keep(chunk, JSON.parse(script.textContent));
    else {
      chunks.set(chunk, false);
      unpacking.push(unpacked(script.textContent).then((details) => keep(chunk, details)));
    }
  }
  if (unpacking.length) Promise.all(unpacking).then(then);
  return wanted.every((chunk) => chunks.get(chunk));
}

function unpacked(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}
