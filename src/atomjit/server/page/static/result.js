// Shows a result. Whatever comes from a file or from the server is written with textContent, never as markup.

const GPA_PER_EV_PER_A3 = 160.2176634;
const COMPONENTS = ["xx", "yy", "zz", "yz", "xz", "xy"];

export const byId = (id) => document.getElementById(id);

export function show({ file, frame, frames, model, formula, symbols, pbc, energy, forces, stress, picture }) {
  const sizes = forces.map((force) => Math.hypot(...force));
  byId("formula").textContent = `${formula}, ${symbols.length} ${symbols.length === 1 ? "atom" : "atoms"}`;
  byId("source").textContent = frames > 1 ? `${file}, frame ${frame}` : file;
  byId("answered-by").textContent = model;
  byId("energy").textContent = `${fixed(energy, 5)} eV (${fixed(energy / symbols.length, 5)} eV/atom)`;
  byId("largest-force").textContent = `${fixed(sizes.reduce((a, b) => Math.max(a, b)), 4)} eV/Å`;
  byId("stress").hidden = !stress;
  if (stress) {
    const gigapascals = stress.map((value) => value * GPA_PER_EV_PER_A3);
    byId("pressure").textContent = `${fixed(-(gigapascals[0] + gigapascals[1] + gigapascals[2]) / 3, 3)} GPa`;
    fill("stress", COMPONENTS.map((name, i) => [name, fixed(stress[i], 5), fixed(gigapascals[i], 3)]));
  } else {
    const cause = pbc.includes(true) ? "this cell lacks a vector" : "this is a molecule with no cell";
    byId("pressure").textContent = `None. Stress needs the volume of a cell of three vectors, and ${cause}.`;
  }
  fill("forces", forces.map((force, i) => [i, symbols[i], ...[...force, sizes[i]].map(narrow)]));
  byId("picture").src = `data:image/png;base64,${picture}`;
  byId("result").hidden = false;
}

export function list(id, sentences) {
  byId(id).replaceChildren(...sentences.map((sentence) => element("li", sentence)));
}

function fixed(value, digits) {
  return value.toFixed(digits).replace(/^-(?=[0.]+$)/, "");
}

// Large forces give up decimals, so that their table fits a phone.
function narrow(force) {
  return fixed(force, Math.max(0, 5 - Math.abs(force).toFixed(0).length));
}

function element(tag, text = "") {
  return Object.assign(document.createElement(tag), { textContent: text });
}

function fill(table, rows) {
  const body = document.createDocumentFragment();
  for (const cells of rows) body.appendChild(element("tr")).append(...cells.map((cell) => element("td", cell)));
  byId(table).tBodies[0].replaceChildren(body);
}
