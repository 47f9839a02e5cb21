// The report's script: the table of examples, with its filters and sorting, and the copy buttons.
"use strict";

// Only one page of rows is ever in the document, so that the size of the pool does not matter.
const ROWS_PER_PAGE = 15;
const MAX_LABELS_LISTED = 200;
const COLUMNS = ["rank", "score", "error", "count", "label", "text", "place", "marked"];

// Users' text reaches the page only through `append`, which never parses it as HTML.
function element(tag, className, ...content) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...content);
  return node;
}

function formatNumber(value) {
  if (value === null) return "";
  return Math.abs(value) < 10 ? value.toFixed(4) : value.toFixed(1);
}

function tableRow(row) {
  const numbers = [row.rank, formatNumber(row.score), formatNumber(row.error), row.count ?? ""];
  const badge = row.marked ? [element("span", "badge", "review")] : [];
  const location = row.place ? [element("span", "note", row.place)] : [];
  return element(
    "tr",
    row.marked ? "marked" : "",
    ...numbers.map((value) => element("td", "figure", value)),
    element("td", "", row.label),
    element("td", "", ...badge, ...location, element("div", "", row.text)),
  );
}

function csvCell(value) {
  if (typeof value !== "string") return value ?? "";
  const text = /^(\s*[=+\-@]|[\t\r])/.test(value) ? `'${value}` : value;
  return `"${text.replaceAll('"', '""')}"`;
}

function saveAsCsv(rows) {
  const lines = [COLUMNS, ...rows.map((row) => COLUMNS.map((name) => csvCell(row[name])))];
  // Without a byte order mark, Excel reads UTF-8 as the local encoding.
  const file = new Blob(["\ufeff", lines.join("\r\n"), "\r\n"], { type: "text/csv" });
  Object.assign(element("a", ""), { href: URL.createObjectURL(file), download: "examples.csv" }).click();
}

function setUpExamples(root) {
  const { examples, views } = JSON.parse(root.querySelector("script").textContent);
  const control = (name) => root.querySelector(`[name="${name}"]`);
  const labels = [...new Set(examples.map(([, label]) => label))].sort();
  const collator = new Intl.Collator(undefined, { numeric: true });
  let rows = [];
  let page = 0;
  let sort = { column: "rank", sign: 1 };

  function compare(first, second) {
    const [a, b] = [first[sort.column], second[sort.column]];
    if (a === null || b === null) return (a === null) - (b === null);
    return sort.sign * (typeof a === "string" ? collator.compare(a, b) : a - b);
  }

  function select() {
    const view = views[control("view").selectedIndex];
    const label = labels[control("label").selectedIndex - 1];
    const words = control("search").value.toLowerCase();
    const onlyMarked = control("marked").checked;
    rows = view.rows
      .map(([exampleIndex, score, error, count], position) => {
        const [text, label, place, marked] = examples[exampleIndex];
        return { rank: position + 1, score, error, count, label, text, place, marked };
      })
      .filter((row) => (label === undefined || row.label === label) && (row.marked || !onlyMarked))
      .filter((row) => `${row.text} ${row.label}`.toLowerCase().includes(words))
      .sort(compare);
    root.querySelector(".about").textContent = view.note;
    for (const button of root.querySelectorAll("[data-sort]")) {
      const direction = sort.sign > 0 ? "ascending" : "descending";
      button.parentElement.ariaSort = button.dataset.sort === sort.column ? direction : null;
    }
    show(0);
  }

  function show(number) {
    page = number;
    const start = page * ROWS_PER_PAGE;
    const end = Math.min(start + ROWS_PER_PAGE, rows.length);
    const [from, to, all] = [start + 1, end, rows.length].map((count) => count.toLocaleString("en"));
    root.querySelector("tbody").replaceChildren(...rows.slice(start, end).map(tableRow));
    root.querySelector("output").value = end ? `${from} to ${to} of ${all}` : "No example matches";
    control("previous").disabled = page === 0;
    control("next").disabled = end === rows.length;
  }

  control("view").append(...views.map((view) => new Option(view.name)));
  const listed = labels.length > MAX_LABELS_LISTED ? [] : labels;
  control("label").append(new Option("all"), ...listed.map((label) => new Option(label || "none")));
  control("marked").disabled = !examples.some(([, , , marked]) => marked);
  control("marked").addEventListener("change", ({ target }) => {
    sort = { column: target.checked ? "score" : "rank", sign: 1 };
  });
  root.addEventListener("change", ({ target }) => target !== control("search") && select());
  control("search").addEventListener("input", select);
  control("previous").addEventListener("click", () => show(page - 1));
  control("next").addEventListener("click", () => show(page + 1));
  control("save").addEventListener("click", () => saveAsCsv(rows));
  root.querySelector("thead").addEventListener("click", ({ target }) => {
    const column = target.dataset.sort;
    if (!column) return;
    sort = { column, sign: column === sort.column ? -sort.sign : 1 };
    select();
  });
  select();
}

// `navigator.clipboard` is missing from a page that is served over plain HTTP.
function copy(button) {
  function fill(event) {
    event.clipboardData.setData("text/plain", JSON.parse(button.dataset.copy));
    event.preventDefault();
  }
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  const name = (button.dataset.name ??= button.textContent);
  button.textContent = isCopied ? "Copied" : "Select the text to copy it";
  setTimeout(() => (button.textContent = name), 2000);
}

document.querySelectorAll(".examples").forEach(setUpExamples);
for (const button of document.querySelectorAll("[data-copy]")) {
  button.addEventListener("click", () => copy(button));
}
