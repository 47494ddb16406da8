// Filter and sort the table of ranges. The controls appear only if this script runs.
"use strict";

const table = document.getElementById("ranges");
const body = table.tBodies[0];
const rows = [...body.rows]; // in the order of execution
const headings = [...table.querySelectorAll("th[data-sort]")];
const chart = document.getElementById("limits");
const marks = [...chart.querySelectorAll("[data-row]")];
const [controls, words, kind, phase, count] = ["filter", "words", "kind", "phase", "count"].map(
  (id) => document.getElementById(id),
);

// A row is found by its place, the calls that led there, and its op.
const searched = rows.map(({ cells: [, where, op] }) =>
  [where.textContent, where.title, op.textContent].join(" ").toLowerCase(),
);

function filter() {
  const wanted = words.value.toLowerCase().split(/\s+/);
  const classes = [kind.value, phase.value].filter(Boolean);
  const shown = rows.map(
    (row, i) =>
      wanted.every((word) => searched[i].includes(word)) &&
      classes.every((name) => row.classList.contains(name)),
  );
  rows.forEach((row, i) => row.toggleAttribute("hidden", !shown[i]));
  marks.forEach((mark) => mark.classList.toggle("dimmed", !shown[mark.dataset.row]));
  count.value = `${shown.filter(Boolean).length} of ${rows.length} rows`;
}

// Rows with equal keys stay in the order of execution, and blank cells go last in both directions.
function sort(heading, direction) {
  const isNumber = heading.classList.contains("number");
  const compare = isNumber
    ? (a, b) => (a > b) - (a < b)
    : new Intl.Collator("en", { numeric: true }).compare;
  const sign = direction === "ascending" ? 1 : -1;
  const keyed = rows.map((row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, key: isNumber ? Number(cell.dataset.value) : cell.textContent };
  });
  keyed.sort((a, b) => Number.isNaN(a.key) - Number.isNaN(b.key) || sign * compare(a.key, b.key));

  body.replaceChildren(); // moving rows out of a long table one at a time is slow
  for (const { row } of keyed) body.append(row);
  for (const other of headings) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", direction);
}

function reveal(row) {
  if (row.hidden) {
    words.value = kind.value = phase.value = "";
    filter();
  }
  row.tabIndex = -1;
  row.scrollIntoView({ block: "center" });
  row.focus({ preventScroll: true });
}

for (const heading of headings) {
  const button = document.createElement("button");
  button.append(...heading.childNodes);
  heading.append(button);
  button.addEventListener("click", () => {
    const reversed = { ascending: "descending", descending: "ascending" };
    sort(heading, reversed[heading.getAttribute("aria-sort")] ?? heading.dataset.sort);
  });
}
headings[0].setAttribute("aria-sort", "ascending");

chart.classList.add("linked");
chart.addEventListener("click", ({ target }) => {
  const mark = target.closest("[data-row]");
  if (mark) reveal(rows[mark.dataset.row]);
});

controls.addEventListener("input", filter);
controls.hidden = false;
filter();
