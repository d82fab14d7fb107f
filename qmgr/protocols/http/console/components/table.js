// A table, which a narrow screen displays as a list of cards.

import { h } from "../dom.js";
import { formatCount, formatNumber } from "../format.js";
import { renderEmptyState, limitItems } from "./layout.js";

const MAX_ROWS = 100;
/** A table with fewer rows shows its total only while it is filtered. */
const MIN_ROWS_FOR_TOTAL = 10;

/**
 * Each column is an array of its label, a function that renders a row's cell, and optionally a CSS class. Tables with
 * the same `listName` share the state of their "Show all" button. `total` replaces the table's own count of rows.
 */
export function renderTable(
  page,
  { rows, columns, key = (row) => row.name, emptyText = "Nothing matches.", listName = "rows", total },
) {
  if (!rows.length) return renderEmptyState(emptyText);
  const visibleColumns = columns.filter(([, , className]) => className !== "buttons" || page.session.canOperate);
  const [visibleRows, moreButton] = limitItems(page, listName, rows, MAX_ROWS);
  const renderCells = (row) =>
    visibleColumns.map(([label, renderCell, className]) =>
      h("td", { class: className, "data-label": label }, renderCell(row)),
    );
  return [
    total ?? renderTotal(page, visibleRows.length, rows.length),
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          visibleColumns.map(([label, , className]) => h("th", { class: className, scope: "col" }, label)),
        ),
      ),
      h(
        "tbody",
        visibleRows.map((row) => h("tr", { key: key(row) }, renderCells(row))),
      ),
    ),
    moreButton,
  ];
}

function renderTotal(page, visibleCount, rowCount) {
  const isFiltered = Boolean(page.state.filter?.trim());
  if (rowCount < MIN_ROWS_FOR_TOTAL && !isFiltered) return null;
  const totalText = formatCount(rowCount, isFiltered ? "matching row" : "row");
  return h("p.total", visibleCount < rowCount ? `The first ${formatNumber(visibleCount)} of ${totalText}` : totalText);
}
