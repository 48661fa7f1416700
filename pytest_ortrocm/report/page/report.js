"use strict";

const byId = (id) => document.getElementById(id);
const OPEN_UP_TO = 20; // suites that a filter opens by itself

const suites = [...document.querySelectorAll(".suite")].map((element) => ({
  element,
  batches: [...element.querySelectorAll(".batch")].map((batch) => ({
    batch,
    rows: [...batch.children].map((row) => {
      const [name, message] = [".name", ".message"].map((part) => row.querySelector(part).textContent);
      return { row, text: `${element.dataset.name}::${name} ${message}`.toLowerCase() };
    }),
  })),
}));

function filter() {
  const words = byId("words").value.toLowerCase().split(/\s+/).filter(Boolean);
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
        shown += match;
      }
      batch.hidden = shown === 0;
      total += shown;
    }
    element.hidden = total === before;
    element.open = active && !element.hidden && ++opened <= OPEN_UP_TO;
  }
  byId("matches").value = active ? `${total.toLocaleString("en")} matching` : "";
}

function reveal(hash) {
  const suite = byId(hash.slice(1));
  if (!suite?.matches(".suite")) return;
  if (suite.hidden) {
    byId("words").value = byId("outcome").value = "";
    filter();
  }
  suite.open = true;
}

byId("filter").hidden = false;
byId("filter").addEventListener("input", filter);
document.addEventListener("click", (event) => reveal(event.target.closest("a")?.hash ?? ""));
reveal(location.hash);
