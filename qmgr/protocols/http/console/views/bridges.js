// The list of Kafka, file and SQL bridges. The node's status includes them, so this view loads no other data.

import { encodePath } from "../api.js";
import { h } from "../dom.js";
import { compareNames, truncateText, formatNumber } from "../format.js";
import { renderBadge } from "../components/badge.js";
import { renderActionButton, renderHeading, renderName } from "../components/layout.js";
import { renderTable } from "../components/table.js";

/** Maps the first word of a bridge's kind to its family. Bridges of different families may share a name. */
const FAMILIES = { Kafka: "kafka", file: "files", SQL: "sql" };

const needsAttention = ({ healthy, rejected }) => !healthy || rejected > 0;

export const title = "Bridges";
export const getBadgeCount = (status) => status.parts.filter(needsAttention).length;

const getSeverity = ({ state, healthy }) =>
  ({ running: "ok", stopped: "stopped", stopping: "busy" })[state] ?? (healthy ? "busy" : "bad");

export function render({ status }, page) {
  const columns = [
    ["Bridge", (bridge) => renderName(bridge.name), "name"],
    ["Kind", (bridge) => bridge.kind],
    ["State", (bridge) => renderBadge(getSeverity(bridge), bridge.state)],
    ["For", (bridge) => page.formatElapsed(bridge.since), "number"],
    ["Lag", (bridge) => bridge.lag != null && formatNumber(bridge.lag), "number"],
    ["Reason", renderReason, "text"],
    ["Actions", (bridge) => renderStartStopButton(page, bridge), "buttons"],
  ];
  const rows = status.parts.toSorted((a, b) => needsAttention(b) - needsAttention(a) || compareNames(a.name, b.name));
  const emptyText =
    "This node has no bridges. They are the sources and destinations under kafka, files and sql in the network file.";
  return [
    renderHeading(title),
    h("section.card", renderTable(page, { rows, columns, key: (row) => `${row.kind} ${row.name}`, emptyText })),
  ];
}

function renderReason({ reason, rejected, rejection }) {
  return [
    truncateText(reason, 600),
    rejected > 0 &&
      h("p", renderBadge("warn", `${formatNumber(rejected)} rejected`), " ", truncateText(rejection, 600)),
  ];
}

function renderStartStopButton(page, { name, kind, state }) {
  if (state === "stopping") return null;
  const [label, verb] = state === "stopped" ? ["Start", "start"] : ["Stop", "stop"];
  const query = { family: FAMILIES[kind.split(" ")[0]] };
  const run = async () => {
    const [bridge] = await page.sendRequest("POST", encodePath`bridges/${name}/${verb}`, { query });
    return `${name} is ${bridge.state}.`;
  };
  const confirmation =
    verb === "stop" && `Stop the ${kind} ${name} on ${page.node}? It stays stopped until someone starts it.`;
  return renderActionButton(page, { label, subject: name, key: kind, confirmation, run });
}
