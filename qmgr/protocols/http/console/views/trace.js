// Traces a message by its id or dedupe key, and shows the progress of each copy.

import { encodePath } from "../api.js";
import { getStatusSeverity, SEVERITIES } from "../severity.js";
import { h } from "../dom.js";
import { compareNames, truncateText, formatDuration, formatNumber } from "../format.js";
import { renderAuditTable } from "../components/audit-table.js";
import { renderBadge } from "../components/badge.js";
import {
  renderCard,
  renderEmptyState,
  renderFields,
  limitItems,
  renderHeading,
  renderLink,
  renderName,
} from "../components/layout.js";
import { renderTimeline } from "../components/timeline.js";

/**
 * The number of copies that are displayed initially, and the maximum of unprocessed copies for which a trace is
 * polled.
 */
const MAX_COPIES = 9;
const STATUS_LABELS = {
  new: "Waiting for a consumer",
  awaiting_send: "Waiting to be sent",
  sent: "No receipt yet",
  awaiting_processing: "Waiting to be processed",
  processing: "Being processed",
  processed: "Processed",
  error: "Failed",
  no_handler: "No handler",
  cancelled: "Cancelled",
};

export const title = "Trace";

/** The destination's status takes precedence, unless the copy is queued on this node again. */
const getLatestStatus = (copy) => (copy.status === "sent" && copy.remote_status) || copy.status;

export async function loadData(get, page) {
  if (page.name && !page.state.result?.isFinal)
    page.state.result = { ...(await fetchTraces(get, page)), at: page.session.api.getNodeTime() };
  const { result } = page.state;
  return { result, asOf: result?.isFinal && result.at };
}

/** A trace that queries much of the fleet has `isFinal` set: it is repeated only on request. */
async function fetchTraces(get, page) {
  try {
    const result = page.on
      ? { traces: await get(encodePath`trace/${page.name}`), unasked: [] }
      : await fetchFleetTraces(get, page);
    const unprocessedCopies = result.traces
      .flatMap((trace) => trace.copies)
      .filter((copy) => getLatestStatus(copy) !== "processed");
    return {
      ...result,
      isFinal:
        page.isManager &&
        (unprocessedCopies.length > MAX_COPIES ||
          result.traces.length > MAX_COPIES ||
          result.traces.some((trace) => trace.node !== page.node)),
    };
  } catch (error) {
    if (error.code !== "not_found" && error.code !== "bad_request") throw error;
    return { traces: [], unasked: [], notFoundMessage: error.message, isFinal: true };
  }
}

/** For a dedupe key, the manager queries every node. Later polls therefore follow the messages that it has found. */
async function fetchFleetTraces(get, page) {
  const fetchByKey = (key) => get(encodePath`nodes/trace/${key}`);
  const previous = page.state.result;
  if (!page.isManager || !previous || previous.traces[0].id === page.name) return fetchByKey(page.name);
  const results = await Promise.all(previous.traces.map((trace) => fetchByKey(trace.id)));
  const selectDistinct = (items, field) => [...new Map(items.map((item) => [item[field], item])).values()];
  return {
    traces: selectDistinct(
      results.flatMap((result) => result.traces),
      "id",
    ),
    unasked: selectDistinct([...previous.unasked, ...results.flatMap((result) => result.unasked)], "node"),
  };
}

export function render({ result }, page) {
  const [skippedNodes, moreButton] = limitItems(page, "unasked", result?.unasked ?? [], MAX_COPIES);
  return [
    renderHeading(title),
    h(
      "section.card",
      renderSearchForm(page),
      result?.isFinal && h("p.note", "This result is not refreshed automatically. Trace again to update it."),
    ),
    result?.notFoundMessage && h("section.card", renderEmptyState(truncateText(result.notFoundMessage, 900))),
    result?.traces.map((trace) => renderTrace(page, trace)),
    skippedNodes.length > 0 &&
      renderCard(
        "Nodes that could not be queried",
        renderFields(skippedNodes.map(({ node, reason }) => [node, truncateText(reason)])),
        moreButton,
      ),
  ];
}

function renderSearchForm(page) {
  const onsubmit = (event) => {
    event.preventDefault();
    const key = new FormData(event.target).get("key");
    if (key !== page.name) return location.assign(page.buildHref("trace", key));
    page.state.result = null;
    page.poller.refresh();
  };
  const input = h("input", {
    name: "key",
    value: page.name,
    required: true,
    autocomplete: "off",
    autocapitalize: "off",
    spellcheck: "false",
  });
  return h("form.row", { onsubmit }, h("label", "Message id or dedupe key", input), h("button.primary", "Trace"));
}

function renderTrace(page, trace) {
  const getRank = (copy) => SEVERITIES.indexOf(getStatusSeverity(getLatestStatus(copy)));
  const copies = trace.copies.toSorted((a, b) => getRank(a) - getRank(b) || compareNames(a.destination, b.destination));
  const [visibleCopies, moreButton] = limitItems(page, trace.id, copies, MAX_COPIES);
  const totals = [...Map.groupBy(copies, getLatestStatus)].map(([status, group]) => [
    renderBadge(getStatusSeverity(status), `${formatNumber(group.length)} ${status}`),
    " ",
  ]);
  return renderCard(
    trace.id,
    renderFields([
      ["Class", trace.class],
      ["From", trace.source ? [renderName(trace.source), " on ", renderName(trace.origin)] : trace.origin],
      ["Dedupe key", trace.dedupe_key],
      [
        "Became",
        trace.published.length > 0 && trace.published.map((id) => h("p", renderLink(page.buildHref("trace", id), id))),
      ],
      ["Copies", copies.length > 1 && totals],
    ]),
    !copies.length && renderEmptyState("No route carried it, so it has no destination."),
    h(
      "div.copies",
      visibleCopies.map((copy) => renderCopy(page, trace, copy)),
    ),
    moreButton,
    trace.audit?.length > 0 && [h("h3", "Changes by operators"), renderAuditTable(page, trace.audit)],
  );
}

function renderCopy(page, trace, copy) {
  const status = getLatestStatus(copy);
  const formatOffset = (at) => at && `+${formatDuration((new Date(at) - new Date(trace.accepted_at)) / 1000)}`;
  const wasSent = copy.status === "sent" && copy.node !== trace.node;
  const currentNode = copy.status_node ?? (wasSent ? copy.node : trace.node);
  // The body of a message that has left its queue is in the history of the nodes that sent it.
  const hasLeft = status === "processed" || status === "sent";
  const bodyNode = !hasLeft ? currentNode : wasSent ? trace.node : trace.origin;
  const canOpen = !(hasLeft && bodyNode === copy.node) && (bodyNode === page.node || page.isManager);
  const updatedAt = status === "sent" ? null : copy.updated_at;
  return h(
    "div.copy",
    { key: `${copy.destination} ${copy.node} ${copy.copy}` },
    h("h3", "To ", renderName(copy.destination), !copy.destination.includes("@") && [" on ", renderName(copy.node)]),
    renderTimeline(
      [
        { key: "accepted", severity: "ok", title: ["Accepted on ", renderName(trace.origin)], at: trace.accepted_at },
        wasSent && {
          key: "sent",
          severity: "ok",
          title: ["Sent from ", renderName(trace.node)],
          at: copy.sent_at,
          note: formatOffset(copy.sent_at),
        },
        {
          key: "latest",
          severity: getStatusSeverity(status),
          title: [STATUS_LABELS[status], status !== "sent" && [" on ", renderName(currentNode)]],
          at: updatedAt,
          note: formatOffset(updatedAt),
          description: copy.reason && truncateText(copy.reason, 600),
        },
      ].filter(Boolean),
    ),
    canOpen && h("a", { href: page.buildHref("messages", trace.id, { on: bodyNode }) }, "Open the message"),
  );
}
