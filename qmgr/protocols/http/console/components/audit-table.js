// A table of audit records.

import { formatDateTime } from "../format.js";
import { renderBadge } from "./badge.js";
import { renderName } from "./layout.js";
import { renderTable } from "./table.js";

const COLUMNS = [
  ["Action", (record) => renderName(record.action), "name"],
  ["At", (record) => formatDateTime(record.at)],
  ["Who", (record) => renderName(record.who), "text"],
  ["Via", (record) => [`${record.interface} on `, renderName(record.from_node)], "text"],
  ["Detail", (record) => renderName(record.detail), "text"],
  ["Outcome", ({ outcome }) => (outcome == null ? renderBadge("busy", "not finished") : renderName(outcome)), "text"],
];

export function renderAuditTable(page, records, emptyText) {
  const key = (record) => `${record.number} ${record.node}`;
  return renderTable(page, { rows: records, columns: COLUMNS, key, emptyText, listName: "audit" });
}
