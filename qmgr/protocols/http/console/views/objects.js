// The queues, exchanges and bindings that AMQP clients have declared.

import { encodePath } from "../api.js";
import { formatCount, formatNumber, truncateText } from "../format.js";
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

const FLAG_LABELS = { durable: "durable", exclusive: "exclusive", auto_delete: "auto-delete", internal: "internal" };

export const title = "Objects";

export async function loadData(get) {
  const [queues, exchanges, bindings] = await Promise.all([get("declared-queues"), get("exchanges"), get("bindings")]);
  return { queues, exchanges, bindings: bindings.sort((a, b) => !a.problem - !b.problem) };
}

export function render({ queues, exchanges, bindings }, page) {
  return [
    renderHeading("Declared objects", renderFilterInput(page, "Filter objects")),
    renderCard("Declared queues", renderQueues(page, queues)),
    renderCard("Exchanges", renderExchanges(page, exchanges)),
    renderCard("Bindings", renderBindings(page, bindings)),
  ];
}

const renderToken = ({ token }) => token && renderName(token);

/** Renders an object's flags and its arguments, as in "durable, x-max-length=10". */
function renderSettings(object) {
  const flags = Object.keys(FLAG_LABELS).filter((flag) => object[flag]);
  const settings = Object.entries(object.arguments).map(([name, value]) => `${name}=${JSON.stringify(value)}`);
  const text = [...flags.map((flag) => FLAG_LABELS[flag]), ...settings].join(", ");
  return text && renderName(truncateText(text));
}

function renderQueues(page, queues) {
  const columns = [
    ["Queue", (queue) => renderLink(page.buildHref("queues", queue.name), queue.name), "name"],
    ["Settings", renderSettings, "text"],
    ["Subscription", ({ subscription }) => subscription && renderSubscription(subscription), "text"],
    ["Token", renderToken, "text"],
    ["Ready", (queue) => formatNumber(queue.message_count), "number"],
    ["Consumers", (queue) => formatNumber(queue.consumer_count), "number"],
    ["Actions", (queue) => renderDeleteQueueButton(page, queue), "buttons"],
  ];
  const rows = applyFilter(page, queues, (queue) => [queue.name, queue.token, queue.subscription?.topic]);
  const emptyText = queues.length ? undefined : "No client has declared a queue.";
  return renderTable(page, { rows, columns, emptyText, listName: "queues" });
}

function renderSubscription({ name, topic, shared, selector }) {
  return [
    name && [renderName(name), " "],
    "to ",
    renderName(topic),
    shared && ", shared",
    selector && [", where ", renderName(truncateText(selector))],
  ];
}

function renderDeleteQueueButton(page, { name, message_count, consumer_count }) {
  const run = async () => {
    await page.sendRequest("DELETE", encodePath`declared-queues/${name}`);
    return `Deleted the queue ${name}.`;
  };
  const confirmation =
    `Delete the queue ${name} on ${page.node}, with its bindings and all its messages? It has ` +
    `${formatCount(message_count, "ready message")} and ${formatCount(consumer_count, "consumer")}. ` +
    "This cannot be undone.";
  return renderActionButton(page, { label: "Delete", subject: `queue ${name}`, confirmation, run });
}

function renderExchanges(page, exchanges) {
  const columns = [
    ["Exchange", (exchange) => (exchange.name ? renderName(exchange.name) : "(default)"), "name"],
    ["Type", (exchange) => exchange.type],
    ["Settings", renderSettings, "text"],
    ["Token", renderToken, "text"],
    ["Bindings", (exchange) => formatNumber(exchange.binding_count), "number"],
    ["Published", (exchange) => exchange.published_count > 0 && formatNumber(exchange.published_count), "number"],
    [
      "Unroutable",
      (exchange) => exchange.unroutable_count > 0 && renderBadge("warn", formatNumber(exchange.unroutable_count)),
      "number",
    ],
    ["Actions", (exchange) => renderDeleteExchangeButton(page, exchange), "buttons"],
  ];
  const rows = applyFilter(page, exchanges, (exchange) => [exchange.name, exchange.type, exchange.token]);
  return renderTable(page, { rows, columns, listName: "exchanges" });
}

function renderDeleteExchangeButton(page, { name, binding_count }) {
  // The node predeclares these, and refuses to delete them.
  if (!name || name.startsWith("amq.")) return null;
  const run = async () => {
    await page.sendRequest("DELETE", encodePath`exchanges/${name}`);
    return `Deleted the exchange ${name}.`;
  };
  const confirmation =
    `Delete the exchange ${name} on ${page.node}, with its ${formatCount(binding_count, "binding")}? ` +
    "Publishes to it will fail until a client declares it again.";
  return renderActionButton(page, { label: "Delete", subject: `exchange ${name}`, confirmation, run });
}

function renderBindings(page, bindings) {
  const columns = [
    ["Source", ({ source, system }) => [renderName(source), system && [" for ", renderName(system)]], "name"],
    ["Destination", (binding) => [`${binding.destination_kind} `, renderName(binding.destination)], "text"],
    ["Routing key", (binding) => binding.routing_key && renderName(binding.routing_key), "text"],
    [
      "Filter",
      (binding) => [renderSettings(binding), binding.selector && [" ", renderName(truncateText(binding.selector))]],
      "text",
    ],
    ["Token", renderToken, "text"],
    [
      "State",
      ({ problem }) =>
        problem ? [renderBadge("warn", "unusable"), " ", truncateText(problem)] : renderBadge("ok", "active"),
      "text",
    ],
    ["Actions", (binding) => renderUnbindButton(page, binding), "buttons"],
  ];
  const keyedBindings = bindings.map((binding, index) => ({ ...binding, index }));
  const rows = applyFilter(page, keyedBindings, (binding) => [
    binding.source,
    binding.destination,
    binding.routing_key,
    binding.token,
  ]);
  const emptyText = bindings.length ? undefined : "No client has declared a binding.";
  return renderTable(page, { rows, columns, key: (binding) => binding.index, emptyText, listName: "bindings" });
}

function renderUnbindButton(page, { source, destination, destination_kind, routing_key, index }) {
  const run = async () => {
    const query = { routing_key, to_exchange: destination_kind === "exchange" };
    const count = await page.sendRequest("DELETE", encodePath`bindings/${source}/${destination}`, { query });
    return `Deleted ${formatCount(count, "binding")}.`;
  };
  const confirmation =
    `Delete every binding from ${source} to the ${destination_kind} ${destination} with the routing key ` +
    `"${routing_key}" on ${page.node}, whatever its filter? Their messages will no longer go there.`;
  const subject = `${destination} from ${source}`;
  return renderActionButton(page, { label: "Unbind", subject, key: index, confirmation, run });
}
