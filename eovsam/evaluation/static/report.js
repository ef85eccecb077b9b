// Sorting and filtering of the report's tables. The page is complete without this script.

const collator = new Intl.Collator(undefined, { numeric: true });

/**
 * Compare two cells of one column. A missing number is last in both directions.
 * @param {HTMLTableCellElement} first
 * @param {HTMLTableCellElement} second
 * @param {number} direction 1 for ascending, or -1 for descending.
 * @returns {number}
 */
function compareCells(first, second, direction) {
  const [firstValue, secondValue] = [first.dataset.value, second.dataset.value];
  if (firstValue === undefined) {
    return direction * collator.compare(first.textContent, second.textContent);
  }
  if (firstValue === "" || secondValue === "") {
    return Number(firstValue === "") - Number(secondValue === "");
  }
  return direction * (Number(firstValue) - Number(secondValue));
}

/**
 * Sort a table by a column, in ascending order unless it already has that order.
 * @param {HTMLTableElement} table
 * @param {HTMLTableCellElement} header
 */
function sortTable(table, header) {
  const direction = header.ariaSort === "ascending" ? -1 : 1;
  for (const cell of table.querySelectorAll("th")) cell.ariaSort = null;
  header.ariaSort = direction === 1 ? "ascending" : "descending";
  const [body, column] = [table.tBodies[0], header.cellIndex];
  const rows = [...body.rows].toSorted((first, second) =>
    compareCells(first.cells[column], second.cells[column], direction),
  );
  body.replaceChildren(...rows);
}

/**
 * Hide the rows whose first cell does not contain `query`, ignoring case.
 * @param {HTMLTableElement} table
 * @param {string} query
 */
function filterRows(table, query) {
  for (const row of table.tBodies[0].rows) {
    row.hidden = !row.cells[0].textContent.toLowerCase().includes(query.toLowerCase());
  }
}

for (const table of document.querySelectorAll("table")) {
  for (const header of table.querySelectorAll("th")) {
    header.addEventListener("click", () => sortTable(table, header));
  }
  const input = table.closest("section")?.querySelector("input");
  input?.addEventListener("input", () => filterRows(table, input.value.trim()));
}
