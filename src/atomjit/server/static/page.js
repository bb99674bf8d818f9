// Whatever comes from a file or from the server is written with textContent, never as markup.

const GPA_PER_EV_PER_A3 = 160.2176634;
const byId = (id) => document.getElementById(id);

let file = null;
let running = null;

async function ask(path, options = {}) {
  const key = byId("key").value.trim();
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw new Error(`The request did not reach the server (${error.message}).`);
  });
  if (response.ok) return response.json();
  const refusal = await response.json().catch(() => ({}));
  let message = refusal.error ?? `The server answered ${response.status}.`;
  if (response.status === 401) {
    byId("key-row").hidden = false;
    message = key ? "That API key is wrong." : "This server needs an API key. Enter it above.";
  }
  throw Object.assign(new Error(message), { status: response.status });
}

function report(status, error = "") {
  byId("status").textContent = status;
  byId("error").textContent = error;
}

async function listModels() {
  try {
    const { models } = await ask("models");
    const chosen = byId("model").value;
    byId("model").replaceChildren(...models.map(({ name }) => new Option(name, name, false, name === chosen)));
    report("");
    await calculate();
  } catch (error) {
    if (error.status !== 503) return report("", error.message);
    report("Waiting for the models to load…");
    setTimeout(listModels, 1000);
  }
}

async function calculate() {
  if (!file || !byId("model").value) return;
  running?.abort();
  const { signal } = (running = new AbortController());
  byId("result").hidden = true;
  report("Calculating…");
  try {
    const query = new URLSearchParams({ name: file.name, model: byId("model").value });
    show(await ask(`page/predict?${query}`, { method: "POST", body: file, signal }));
    report("");
  } catch (error) {
    if (!signal.aborted) report("", error.message);
  }
}

function show({ formula, symbols, energy, forces, stress, notes, picture }) {
  const sizes = forces.map((force) => Math.hypot(...force));
  byId("formula").textContent = `${formula}, ${symbols.length} ${symbols.length === 1 ? "atom" : "atoms"}`;
  byId("notes").replaceChildren(...notes.map((note) => element("li", note)));
  byId("energy").textContent = `${fixed(energy, 5)} eV (${fixed(energy / symbols.length, 5)} eV/atom)`;
  byId("largest-force").textContent = `${fixed(sizes.reduce((a, b) => Math.max(a, b)), 4)} eV/Å`;
  byId("pressure").textContent = "None: there is no cell of three vectors";
  byId("stress").hidden = !stress;
  if (stress) {
    const gigapascals = stress.map((value) => value * GPA_PER_EV_PER_A3);
    byId("pressure").textContent = `${fixed(-(gigapascals[0] + gigapascals[1] + gigapascals[2]) / 3, 3)} GPa`;
    fill("stress", [
      ["eV/Å³", ...stress.map((value) => fixed(value, 5))],
      ["GPa", ...gigapascals.map((value) => fixed(value, 3))],
    ]);
  }
  fill("forces", forces.map((force, i) => [i, symbols[i], ...[...force, sizes[i]].map((value) => fixed(value, 4))]));
  byId("picture").src = `data:image/png;base64,${picture}`;
  byId("result").hidden = false;
}

function fixed(value, digits) {
  return value.toFixed(digits).replace(/^-(?=[0.]+$)/, "");
}

function element(tag, text = "") {
  return Object.assign(document.createElement(tag), { textContent: text });
}

function fill(table, rows) {
  const body = document.createDocumentFragment();
  for (const cells of rows) body.appendChild(element("tr")).append(...cells.map((cell) => element("td", cell)));
  byId(table).tBodies[0].replaceChildren(body);
}

function choose(files) {
  if (!files.length) return;
  file = files[0];
  byId("chosen").textContent = file.name + (files.length > 1 ? ` (the first of ${files.length} files)` : "");
  calculate();
}

byId("file").addEventListener("change", ({ target }) => {
  choose(target.files);
  target.value = ""; // so that choosing the same file again, after editing it, counts as a change
});
byId("model").addEventListener("change", calculate);
byId("key").addEventListener("change", listModels);
byId("form").addEventListener("submit", (event) => event.preventDefault());
for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", kind === "dragover");
    if (kind === "drop") choose(event.dataTransfer.files);
  });
}
listModels();
