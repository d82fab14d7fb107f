// The messages in one queue. The URL parameter `status` is one status, or "failed" for all of `FAILED_STATUSES`.
// `where` and `contains` filter the messages, and `after` or `before` selects a page.

import { MessageScan } from "../message-scan.js";
import { getStatusSeverity } from "../severity.js";
import { h } from "../dom.js";
import { truncateText, formatCount, formatNumber, formatSize } from "../format.js";
import { renderBadge } from "../components/badge.js";
import { renderCard, renderEmptyState, renderHeading, renderLink, renderName } from "../components/layout.js";
import {
  addRowKeys,
  FAILED_STATUSES,
  renderBulkActions,
  renderDestinationError,
  renderMessageActions,
  renderOldNodeNote,
} from "../components/message-actions.js";
import { renderProgress } from "../components/progress.js";
import { renderTable } from "../components/table.js";

const STATUS_FILTERS = [["All"], ["Failed", "failed"], ["Being processed", "processing"]];

export const title = "Queue";

const isFiltered = ({ params }) => Boolean(params.where || params.contains);

/** A filter makes the node scan the queue, so its result is refreshed only on request, or after an action. */
export async function loadData(get, page) {
  const { search } = page.state;
  if (search?.actionCount === page.actionCount) {
    await completeScans(get, page, search.scans);
    return search;
  }
  const { status, where, contains, after, before } = page.params;
  const scans = (status === "failed" ? FAILED_STATUSES : [status]).map(
    (scanStatus) => new MessageScan(page.name, { status: scanStatus, selector: where, contains, after, before }),
  );
  if (!isFiltered(page)) {
    await completeScans(get, page, scans);
    return { scans };
  }
  const { actionCount } = page;
  try {
    await Promise.all(scans.map((scan) => scan.fetchNext(get)));
  } catch (error) {
    if (error.code !== "bad_request") throw error;
    page.state.search = { scans: [], errorMessage: error.message, actionCount };
    return page.state.search;
  }
  page.state.search = { scans, actionCount, asOf: page.session.api.getNodeTime() };
  return { ...page.state.search, isPartial: scans.some((scan) => !scan.isComplete) };
}

function completeScans(get, page, scans) {
  const completeScan = async (scan) => {
    while (!scan.isComplete) {
      await scan.fetchNext(get);
      page.rerender();
    }
  };
  return Promise.all(scans.map(completeScan));
}

export function render({ scans, errorMessage }, page) {
  const selectedStatus = FAILED_STATUSES.includes(page.params.status) ? "failed" : page.params.status;
  const renderStatusLink = ([label, status]) =>
    h("a", { href: buildListHref(page, { status }), "aria-current": status === selectedStatus && "true" }, label);
  const nonEmptyScans = scans.filter((scan) => scan.messages.length);
  const isComplete = scans.every((scan) => scan.isComplete);
  // A 0.1.0 node reports no total, and has no filters.
  const canFilter = isFiltered(page) || scans.every((scan) => scan.total != null);
  return [
    renderHeading(page.name, h("div.status-filter", STATUS_FILTERS.map(renderStatusLink))),
    canFilter && h("section.card", renderFilterForm(page), renderSearchState(page, scans, errorMessage)),
    nonEmptyScans.map((scan) => renderMessageList(page, scan)),
    !nonEmptyScans.length && isComplete && !errorMessage && h("section.card", renderNoMessages(page)),
  ];
}

/** Returns the URL of a page of this queue, with the current filters unless `params` overrides them. */
function buildListHref(page, params) {
  const { status, where, contains } = page.params;
  return page.buildHref("queues", page.name, { status, where, contains, ...params });
}

function renderFilterForm(page) {
  const onsubmit = (event) => {
    event.preventDefault();
    const values = new FormData(event.target);
    const href = buildListHref(page, {
      where: values.get("where").trim() || null,
      contains: values.get("contains") || null,
    });
    if (href !== location.hash) return location.assign(href);
    page.state.search = null;
    page.poller.refresh();
  };
  const renderInput = (label, name, placeholder) => {
    const attributes = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };
    return h("label", label, h("input", { name, placeholder, value: page.params[name], ...attributes }));
  };
  return h(
    "form.row",
    { onsubmit },
    renderInput("Where", "where", "shop = 17 AND total > 100"),
    page.session.canReadBodies && renderInput("Body contains", "contains"),
    h("button", "Filter"),
    isFiltered(page) && h("a.button", { href: buildListHref(page, { where: null, contains: null }) }, "Clear"),
  );
}

function renderSearchState(page, scans, errorMessage) {
  if (errorMessage) return h("p.error-message", { role: "alert" }, truncateText(errorMessage, 600));
  if (!isFiltered(page)) return null;
  const sumField = (field) => scans.reduce((sum, scan) => sum + scan[field], 0);
  const [scannedCount, total, unreadableCount] = ["scannedCount", "total", "unreadableCount"].map(sumField);
  return [
    scans.every((scan) => scan.isComplete)
      ? h("p.note", "This result is not refreshed automatically. Filter again to update it.")
      : renderProgress(
          `Scanned ${formatNumber(scannedCount)} of ${formatCount(total, "message")}`,
          scannedCount,
          total,
        ),
    unreadableCount > 0 &&
      h("p", renderBadge("warn", `${formatCount(unreadableCount, "damaged message")} could not be searched`)),
  ];
}

function renderNoMessages(page) {
  const { status, after, before } = page.params;
  if (after || before)
    return renderEmptyState("There are no more messages. ", h("a", { href: buildListHref(page) }, "First page"));
  return renderEmptyState(status || isFiltered(page) ? "No such messages are here." : "The queue is empty.");
}

function renderPageLinks(page, { status, next, previous, total }) {
  const renderPageLink = (label, cursor) =>
    h("a.button", { key: label, href: buildListHref(page, { status, ...cursor }) }, label);
  return h(
    "div.actions",
    (previous || (total == null && page.params.after)) && renderPageLink("First page"),
    previous && renderPageLink("Previous page", { before: previous }),
    next && renderPageLink("Next page", { after: next }),
    next && total != null && renderPageLink("Last page", { before: "end" }),
  );
}

function describeTotal(page, { messages, total }) {
  if (total == null) return `${formatCount(messages.length, "message")} on this page`;
  const totalText = formatCount(total, "message");
  if (isFiltered(page)) return `${formatCount(messages.length, "match", "matches")} on this page, among ${totalText}`;
  return messages.length < total ? `${formatNumber(messages.length)} of ${totalText}` : totalText;
}

function renderMessageList(page, scan) {
  const { status, messages } = scan;
  const columns = [
    ["Message", (message) => h("span.id", renderLink(page.buildHref("messages", message.id), message.id)), "name"],
    ["Status", (message) => renderBadge(getStatusSeverity(message.status), message.status)],
    [
      "Content",
      (message) => [
        message.class && [renderName(message.class), " "],
        "from ",
        renderName(message.source ?? message.origin),
        message.destination && [" for ", renderName(message.destination)],
        message.dedupe_key && h("p.note", "dedupe key ", renderName(truncateText(message.dedupe_key, 80))),
      ],
      "text",
    ],
    ["Age", (message) => page.formatElapsed(message.stored_at), "number"],
    ["Size", (message) => formatSize(message.size), "number"],
    ["Attempts", (message) => message.attempts > 0 && formatNumber(message.attempts), "number"],
    ["Reason", (message) => [message.reason && truncateText(message.reason), renderDestinationError(message)], "text"],
    ["Actions", (message) => renderMessageActions(page, message), "buttons"],
  ];
  const total = h("p.total", describeTotal(page, scan));
  return renderCard(
    status ? `Status ${status}` : "Messages",
    // A bulk action would also change the messages that the filters hide.
    !isFiltered(page) && h("div.actions", renderBulkActions(page, page.name, status, messages)),
    renderOldNodeNote(page, messages),
    renderTable(page, { rows: addRowKeys(messages), columns, key: (row) => row.key, total }),
    scan.isComplete && renderPageLinks(page, scan),
  );
}
