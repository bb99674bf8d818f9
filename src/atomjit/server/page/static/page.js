// The form: what was chosen, and asking the server about it.

import { ask } from "./api.js";
import { EXAMPLES } from "./examples.js";
import { byId, list, show } from "./result.js";
import { asExtendedXyz, asJson, copy, download } from "./takeaway.js";

const PASSING = [0, 502, 503, 504]; // unreachable, loading or busy
const RETRY_MILLISECONDS = 1000;
const PROMPT = byId("chosen").textContent;

let input = null; // { name, content }
let result = null;
let running = null;

function report(status, error = "") {
  byId("status").textContent = status;
  byId("error").textContent = error;
}

// Ends whatever is under way, and takes down the result that it would have replaced.
function begin() {
  running?.abort();
  byId("result").hidden = true;
  list("notes", []);
  list("warnings", []);
  return (running = new AbortController()).signal;
}

// Everything is asked afresh each time, because the server may have restarted with other models or another key.
async function refresh() {
  const signal = begin();
  const key = byId("key").value.trim();
  try {
    offer((await ask("models", key, { signal })).models.map(({ name }) => name));
    if (input) await calculate(key, signal);
    else await ask("page/prepare", key, { method: "POST", signal });
    report("");
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 401) byId("key-row").hidden = false;
    if (error.fields?.frames) describeFile(error.fields);
    if (!PASSING.includes(error.status)) return report("", error.message);
    report(`${error.message} This page keeps trying…`);
    setTimeout(() => signal.aborted || refresh(), RETRY_MILLISECONDS);
  }
}

function offer(names) {
  const chosen = byId("model").value;
  byId("model").replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  if (input && chosen && !names.includes(chosen)) {
    byId("model").selectedIndex = -1;
    throw new Error(`The server no longer has ${chosen}. Choose another model.`);
  }
}

async function calculate(key, signal) {
  report("Calculating…");
  const { name, content } = input;
  const query = new URLSearchParams({ name, model: byId("model").value, frame: byId("frame").value || 0 });
  result = { ...(await ask(`page/predict?${query}`, key, { method: "POST", body: content, signal })), file: name };
  describeFile(result);
  list("warnings", result.warnings);
  show(result);
}

function describeFile({ frames, more_frames: more, notes }) {
  byId("frame-row").hidden = frames === 1 && Number(byId("frame").value) === 0;
  byId("frame").max = more ? "" : frames - 1;
  byId("frames").textContent = more ? `of at least ${frames}, counted from 0` : `of ${frames}, counted from 0`;
  list("notes", notes);
}

function use(name, content, label) {
  input = { name, content };
  byId("chosen").textContent = label;
  byId("frame").value = 0;
  byId("frame-row").hidden = true;
  refresh();
}

async function useFile([file, ...others]) {
  if (!file) return;
  const signal = begin();
  input = null;
  try {
    // A copy, because a browser refuses to read a File again once it has changed on disk.
    const content = new Blob([await file.arrayBuffer()]);
    const label = file.name + (others.length ? ` (the first of ${others.length + 1} files)` : "");
    if (!signal.aborted) use(file.name, content, label);
  } catch {
    report("", `${file.name} could not be opened. Choose one file, not a folder.`);
  }
}

function save(text, suffix) {
  const frame = result.frames > 1 ? `-${result.frame}` : "";
  download(text, `${result.file}${frame}-${result.model}`.replace(/[^\p{L}\p{N}.+-]+/gu, "_") + suffix);
}

byId("file").addEventListener("change", ({ target }) => {
  useFile([...target.files]);
  target.value = ""; // so that choosing the same file again, after editing it, counts as a change
});
for (const button of document.querySelectorAll("[data-example]")) {
  button.addEventListener("click", () => {
    const name = button.dataset.example;
    byId("name").value = ""; // or it would decide the format of whatever is pasted next
    byId("text").value = EXAMPLES[name];
    use(name, EXAMPLES[name], PROMPT);
  });
}
byId("paste").addEventListener("submit", (event) => {
  event.preventDefault();
  use(byId("name").value.trim() || "pasted", byId("text").value, PROMPT);
});
for (const id of ["model", "key", "frame"]) byId(id).addEventListener("change", refresh);
for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return; // text may be dragged into the box
    event.preventDefault();
    document.body.classList.toggle("dragging", kind === "dragover");
    if (kind === "drop") useFile([...event.dataTransfer.files]);
  });
}
byId("copy").addEventListener("click", () => {
  byId("copied").textContent = copy(asJson(result)) ? "Copied" : "The browser refused to copy. Download instead.";
  setTimeout(() => (byId("copied").textContent = ""), 3000);
});
byId("save-json").addEventListener("click", () => save(asJson(result), ".json"));
byId("save-xyz").addEventListener("click", () => save(asExtendedXyz(result), ".extxyz"));
refresh();
