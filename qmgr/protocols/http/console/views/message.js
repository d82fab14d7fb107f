// One stored message: its copies, headers and body.

import { encodePath } from "../api.js";
import { getStatusSeverity } from "../severity.js";
import { h } from "../dom.js";
import { truncateText, formatDateTime, formatNumber, formatSize } from "../format.js";
import { renderBadge } from "../components/badge.js";
import {
  renderCard,
  renderEmptyState,
  renderFields,
  renderHeading,
  renderLink,
  renderName,
} from "../components/layout.js";
import {
  addRowKeys,
  renderDestinationError,
  renderMessageActions,
  renderOldNodeNote,
} from "../components/message-actions.js";
import { renderBody, renderHeaders } from "../components/message-content.js";
import { renderTable } from "../components/table.js";

const MAX_BODY_BYTES = 16 << 10;

export const title = "Message";

export async function loadData(get, page) {
  const query = { body_bytes: page.session.canReadBodies ? MAX_BODY_BYTES : 0 };
  try {
    return { copies: await get(encodePath`messages/${page.name}`, query) };
  } catch (error) {
    if (error.code !== "not_found") throw error;
    return { notFoundMessage: error.message };
  }
}

export function render({ copies, notFoundMessage }, page) {
  const pageHeading = renderHeading(
    page.name,
    h("div.actions", h("a.button", { href: page.buildHref("trace", page.name) }, "Trace")),
  );
  if (notFoundMessage) return [pageHeading, h("section.card", renderEmptyState(notFoundMessage))];
  const [firstCopy] = copies;
  const columns = [
    [
      "Queue",
      (copy) => [
        renderLink(page.buildHref("queues", copy.queue), copy.queue),
        copy.destination && [" for ", renderName(copy.destination)],
      ],
      "name",
    ],
    ["Status", (copy) => renderBadge(getStatusSeverity(copy.status), copy.status)],
    ["Attempts", (copy) => formatNumber(copy.attempts), "number"],
    [
      "Reason",
      (copy) => [
        copy.reason && h("pre", truncateText(copy.reason, MAX_BODY_BYTES)),
        copy.sent_at && h("p.note", `In history. It was sent at ${formatDateTime(copy.sent_at)}.`),
        renderDestinationError(copy),
        copy.retry_at && `Next attempt at ${formatDateTime(copy.retry_at)}`,
      ],
      "text",
    ],
    ["Actions", (copy) => renderMessageActions(page, copy), "buttons"],
  ];
  return [
    pageHeading,
    renderCard(
      "Copies",
      renderOldNodeNote(page, copies),
      renderTable(page, { rows: addRowKeys(copies), columns, key: (row) => row.key }),
    ),
    h(
      "div.two-columns",
      renderCard("Properties", renderProperties(firstCopy)),
      renderCard("Headers", renderHeaders(firstCopy)),
    ),
    renderCard("Body", renderBody(page, firstCopy)),
  ];
}

function renderProperties(message) {
  const { properties } = message;
  return renderFields([
    ["Class", message.class],
    ["Source", message.source],
    ["Origin", message.origin],
    ["Stored", formatDateTime(message.stored_at)],
    ["Expires", message.expires_at && formatDateTime(message.expires_at)],
    ["Priority", message.priority],
    ["Size", formatSize(message.size)],
    ["Key", message.key],
    ["Dedupe key", message.dedupe_key],
    ["Correlation id", message.correlation_id],
    ["Reply to", message.reply_to],
    ["Content type", properties.content_type],
    ["Content encoding", properties.content_encoding],
    ["Message id", properties.message_id],
    ["Type", properties.type],
    ["Timestamp", properties.timestamp && formatDateTime(properties.timestamp)],
    ["App id", properties.app_id],
    ["User id", properties.user_id],
    ["Exchange", properties.exchange],
    ["Routing key", properties.routing_key],
    ["Replayed", message.replayed && "yes"],
  ]);
}
