// The instances of a highly available node, with their roles and lag.

import { h } from "../dom.js";
import { formatAge, truncateText } from "../format.js";
import { renderBadge } from "./badge.js";
import { renderName } from "./layout.js";
import { renderTable } from "./table.js";

/** The same threshold as in the node's own problems, and in the alert QmgrStandbyLagging. */
const MAX_LAG_SECONDS = 10;

function renderRole({ role, ready, lag }) {
  if (role === "missing") return renderBadge("bad", "missing");
  if (role === "active") return renderBadge("ok", "active");
  if (!ready) return renderBadge("busy", "standby, not ready");
  return lag > MAX_LAG_SECONDS ? renderBadge("warn", "standby, lagging") : renderBadge("ok", "standby");
}

/** `haStatus` is the response of `GET /v1/ha`. */
export function renderInstances(page, haStatus) {
  if (haStatus.database_error)
    return h("p", renderBadge("bad", "PostgreSQL is unavailable"), " ", truncateText(haStatus.database_error, 600));
  const columns = [
    ["Instance", (instance) => renderName(instance.name), "name"],
    ["Role", renderRole],
    ["Lag", (instance) => instance.role === "standby" && formatAge(instance.lag), "number"],
    ["Version", (instance) => truncateText(instance.version, 40)],
    ["Reason", (instance) => truncateText(instance.reason, 600), "text"],
  ];
  const emptyText = "No instance has reported yet.";
  return renderTable(page, { rows: haStatus.instances, columns, emptyText, listName: "instances" });
}
