"use strict";

const byId = (id) => document.getElementById(id);
const all = (selector, parent = document) => [...parent.querySelectorAll(selector)];
const OPEN_UP_TO = 20; // suites that a filter opens by itself

function decode(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

// The filter

const suites = all(".suite").map((element) => ({
  element,
  batches: all(".batch", element).map((batch) => ({
    batch,
    rows: [...batch.children].map((row) => {
      const message = row.querySelector(".message").textContent;
      return { row, text: `${decode(row.id)} ${message}`.toLowerCase() };
    }),
  })),
}));

// A pasted line of pytest's summary stands for its id. pytest prints an id relative to the folder it was run in.
function searchWords() {
  const typed = byId("words").value.trim();
  const summaryLine = /^(?:FAILED|ERROR|PASSED|XFAIL|XPASS) (.+?)(?: - .*)?$/.exec(typed);
  const words = (summaryLine ? summaryLine[1] : typed).toLowerCase().split(/\s+/);
  return words.map((word) => word.replace(/^(\.\.?\/)+/, "")).filter(Boolean);
}

function filter() {
  const words = searchWords();
  const outcome = byId("outcome").value;
  const active = words.length > 0 || outcome !== "";
  let total = 0;
  let opened = 0;
  for (const { element, batches } of suites) {
    const before = total;
    for (const { batch, rows } of batches) {
      let shown = 0;
      for (const { row, text } of rows) {
        const match = (!outcome || row.classList.contains(outcome)) && words.every((word) => text.includes(word));
        if (row.hidden === match) row.hidden = !match;
        if (match) shown += 1;
      }
      batch.hidden = shown === 0;
      total += shown;
    }
    element.hidden = total === before;
    if (!element.hidden) opened += 1;
    element.open = active && !element.hidden && opened <= OPEN_UP_TO;
  }
  byId("matches").value = active ? `${total.toLocaleString("en")} matching` : "";
}

// Links

// A chat program may encode a link differently, and a person may type an id after the "#".
function linkTarget(hash) {
  const id = hash.slice(1);
  return byId(id) ?? all("[id]").find((element) => decode(element.id) === decode(id));
}

function reveal(hash) {
  const target = hash.length > 1 && linkTarget(hash);
  if (!target) return;
  if (target.closest("[hidden]")) {
    byId("words").value = "";
    byId("outcome").value = "";
    filter();
  }
  for (let part = target.closest("details"); part; part = part.parentElement.closest("details")) {
    part.open = true;
  }
  if (target.matches(".suite")) target.querySelector("details.failed")?.setAttribute("open", "");
  document.querySelector(".linked")?.classList.remove("linked");
  target.classList.add("linked");
  target.scrollIntoView();
}

// The copy buttons

async function copy(button) {
  const command = button.previousElementSibling;
  getSelection().selectAllChildren(command);
  let copied = true;
  try {
    await navigator.clipboard.writeText(command.textContent);
  } catch {
    copied = document.execCommand("copy"); // a page that is served over plain HTTP has no clipboard object
  }
  button.textContent = copied ? "Copied" : "Press Ctrl-C";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

// The lines of text under the charts

function describeBar(event) {
  const bar = event.target.closest(".bar");
  if (bar) bar.closest(".chart").querySelector(".readout").value = bar.title;
}

function describeStep(event) {
  const plot = event.currentTarget;
  const figure = plot.closest("figure");
  const rows = all("tr[data-x]", figure);
  if (rows.length === 0) return;
  const box = plot.getBoundingClientRect();
  const distance = (row) => Math.abs(row.dataset.x - ((event.clientX - box.left) / box.width) * 100);
  const nearest = rows.reduce((best, row) => (distance(row) < distance(best) ? row : best));
  const values = all("th", figure).map((name, i) => `${name.textContent}: ${nearest.cells[i].textContent}`);
  figure.querySelector(".readout").value = values.join(" · ");
  const cursor = plot.querySelector(".cursor");
  cursor.setAttribute("x1", `${nearest.dataset.x}%`);
  cursor.setAttribute("x2", `${nearest.dataset.x}%`);
  cursor.setAttribute("visibility", "visible");
}

document.body.classList.add("scripted");
byId("filter").hidden = false;
byId("filter").addEventListener("input", filter);
for (const name of ["pointerover", "focusin"]) byId("timeline")?.addEventListener(name, describeBar);
for (const plot of all(".plot")) {
  for (const name of ["pointermove", "pointerdown"]) plot.addEventListener(name, describeStep);
}
document.addEventListener("click", (event) => {
  if (event.target.matches(".repeat button")) copy(event.target);
  // A click on the link to where the page already is changes no hash.
  reveal(event.target.closest("a[href^='#']")?.hash ?? "");
});
addEventListener("hashchange", () => reveal(location.hash));
reveal(location.hash);
