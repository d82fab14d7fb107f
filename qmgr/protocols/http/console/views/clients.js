// The connections to the node's `client_listen`, and their AMQP consumers.

import { compareNames, formatCount, formatNumber, truncateText } from "../format.js";
import { renderBadge } from "../components/badge.js";
import {
  applyFilter,
  renderActionButton,
  renderCard,
  renderFilterInput,
  renderHeading,
  renderLink,
  renderName,
} from "../components/layout.js";
import { renderTable } from "../components/table.js";

const PROTOCOL_NAMES = { amqp091: "AMQP 0-9-1", amqp10: "AMQP 1.0", qmgr: "Python" };
const MODE_NAMES = { manual: "manual ack", auto: "auto ack", browse: "browser" };

export const title = "Clients";

export async function loadData(get) {
  const [connections, consumers] = await Promise.all([get("connections"), get("consumers")]);
  return {
    connections: connections.sort((a, b) => !a.blocked - !b.blocked || a.id - b.id),
    consumers: consumers.sort((a, b) => compareNames(a.queue, b.queue) || a.connection - b.connection),
  };
}

export function render({ connections, consumers }, page) {
  return [
    renderHeading(title, renderFilterInput(page, "Filter clients")),
    renderCard("Connections", renderConnections(page, connections)),
    renderCard("AMQP consumers", renderConsumers(page, consumers)),
  ];
}

const getProtocolName = ({ protocol }) => PROTOCOL_NAMES[protocol] ?? protocol;
const formatNonZero = (count) => count > 0 && formatNumber(count);

function renderConnections(page, connections) {
  const columns = [
    ["Token", (connection) => renderName(connection.token), "name"],
    ["Id", (connection) => connection.id, "number"],
    [
      "Client",
      (connection) => [connection.client_name && [renderName(connection.client_name), " at "], connection.address],
      "text",
    ],
    ["Protocol", (connection) => getProtocolName(connection) + (connection.tls ? ", TLS" : "")],
    [
      "State",
      ({ blocked }) =>
        blocked ? [renderBadge("warn", "blocked"), " ", truncateText(blocked)] : renderBadge("ok", "open"),
      "text",
    ],
    ["For", (connection) => page.formatElapsed(connection.connected_at), "number"],
    ["Published", (connection) => formatNonZero(connection.published), "number"],
    ["Delivered", (connection) => formatNonZero(connection.delivered), "number"],
    ["Unacked", (connection) => formatNonZero(connection.unacked), "number"],
    ["Actions", (connection) => renderCloseButton(page, connection), "buttons"],
  ];
  const rows = applyFilter(page, connections, (connection) => [
    connection.token,
    connection.client_name,
    connection.address,
    getProtocolName(connection),
  ]);
  const emptyText = connections.length ? undefined : "No client is connected to this node's client_listen.";
  return renderTable(page, { rows, columns, key: (connection) => connection.id, emptyText, listName: "connections" });
}

function renderCloseButton(page, { id, token, address, unacked }) {
  const run = async () => {
    await page.sendRequest("DELETE", `connections/${id}`);
    return `Closed connection ${id}.`;
  };
  const confirmation =
    `Close connection ${id} of ${token} from ${address} on ${page.node}? ` +
    (unacked ? `Its ${formatCount(unacked, "unacked message")} will be redelivered. ` : "") +
    "The client may reconnect unless its token is revoked.";
  return renderActionButton(page, { label: "Close", subject: `connection ${id}`, confirmation, run });
}

function renderConsumers(page, consumers) {
  const columns = [
    ["Queue", (consumer) => renderLink(page.buildHref("queues", consumer.queue), consumer.queue), "name"],
    ["Connection", (consumer) => [`${consumer.connection} of `, renderName(consumer.token)], "text"],
    ["Name", (consumer) => renderName(truncateText(consumer.name, 80)), "text"],
    [
      "Mode",
      ({ mode, exclusive, selector }) => [
        MODE_NAMES[mode] ?? mode,
        exclusive && ", exclusive",
        selector && [", where ", renderName(truncateText(selector))],
      ],
      "text",
    ],
    [
      "State",
      ({ paused }) =>
        paused ? [renderBadge("busy", "paused"), " ", truncateText(paused)] : renderBadge("ok", "ready"),
      "text",
    ],
    ["Prefetch", (consumer) => consumer.prefetch != null && formatNumber(consumer.prefetch), "number"],
    ["Delivered", (consumer) => formatNonZero(consumer.delivered), "number"],
    ["Unacked", (consumer) => formatNonZero(consumer.unacked), "number"],
  ];
  // Two channels of one connection may use the same consumer tag.
  const keyedConsumers = consumers.map((consumer, index) => ({ ...consumer, index }));
  const rows = applyFilter(page, keyedConsumers, ({ queue, token, name, selector }) => [queue, token, name, selector]);
  const emptyText = consumers.length ? undefined : "No AMQP client consumes from this node.";
  return renderTable(page, { rows, columns, key: (consumer) => consumer.index, emptyText, listName: "consumers" });
}
