// Searches queues and history, on one node or on every node, and resends what it finds. The URL has the conditions.

import { getStatusSeverity } from "../severity.js";
import { h } from "../dom.js";
import { formatCount, formatNumber, formatSize, formatDateTime, truncateText } from "../format.js";
import { renderBadge } from "../components/badge.js";
import {
  limitItems,
  renderCard,
  renderEmptyState,
  renderFields,
  renderHeading,
  renderLink,
  renderName,
} from "../components/layout.js";
import { renderProgress } from "../components/progress.js";
import { renderTable } from "../components/table.js";
import { confirmAction, showNotification } from "../dialogs.js";

/** A search pauses each time that it has found this many more messages. */
const PAGE_SIZE = 100;
const MAX_NOTES = 5;
const NUMBER_COMPARISON = /([\p{L}_][\p{L}\d_]*) *= *('?)(\d+)\b\2/u;
/** How long the manager waits for each node. It is less than the timeout of a request to the manager. */
const NODE_TIMEOUT_SECONDS = 8;
/** The request's parameter, label and example for each condition. */
const CONDITIONS = [
  ["selector", "Headers match", "order_id = '4711'"],
  ["contains", "Body contains"],
  ["queue", "Queue"],
  ["message_class", "Class"],
];

export const title = "Search";

const getConditions = (page) =>
  Object.fromEntries(CONDITIONS.map(([name]) => [name, page.params[name]]).filter(([, value]) => value));
const hasConditions = (page) => Object.keys(getConditions(page)).length > 0;
const isOpen = (page) => page.session.page === page && !page.session.signal.aborted;

/** The search runs beside the poll, since it can outlast many of them. */
export async function loadData(get, page) {
  if (hasConditions(page) && !page.state.search) startSearch(page);
  return {};
}

function startSearch(page) {
  page.state.search = { messages: [], gone: [], unsearched: [], scanned: 0, unreadable: 0, next: null };
  continueSearch(page);
}

/** Requests pages until the search ends, fails, is stopped, or has found `PAGE_SIZE` more messages. */
async function continueSearch(page) {
  const { search } = page.state;
  const abortController = new AbortController();
  const maxCount = search.messages.length + PAGE_SIZE;
  const scope = page.isManager ? { timeout: NODE_TIMEOUT_SECONDS } : { on: page.on };
  Object.assign(search, { abortController, error: null });
  page.rerender();
  try {
    do {
      const reply = await page.session.api.fetchJson(page.isManager ? "nodes/search" : "search", {
        query: { ...getConditions(page), ...scope, limit: PAGE_SIZE, after: search.next },
        signal: abortController.signal,
      });
      for (const name of ["messages", "gone", "unsearched"]) search[name] = search[name].concat(reply[name]);
      search.scanned += reply.scanned;
      search.unreadable += reply.unreadable;
      Object.assign(search, { next: reply.next, lastReply: reply, isFinished: !reply.next });
      page.rerender();
    } while (search.next && search.messages.length < maxCount && page.state.search === search && isOpen(page));
  } catch (error) {
    if (!abortController.signal.aborted) search.error = error;
  }
  search.abortController = null;
  page.rerender();
}

export function render(data, page) {
  const { search } = page.state;
  const scopeText = page.isManager ? "every node" : page.node;
  return [
    renderHeading(title, h("span.note", `The queues and the history of ${scopeText}.`)),
    h("section.card", renderSearchForm(page)),
    search && [renderResults(page, search), renderOmissions(page, search), renderResendForm(page, search)],
  ];
}

function renderSearchForm(page) {
  const onsubmit = (event) => {
    event.preventDefault();
    const values = Object.fromEntries([...new FormData(event.target)].filter(([, value]) => value));
    if (!Object.keys(values).length) return showNotification("Fill in at least one condition.", "bad");
    const href = page.buildHref("search", null, values);
    if (href === page.buildHref("search", null, getConditions(page))) startSearch(page);
    else location.assign(href);
  };
  const inputs = CONDITIONS.filter(([name]) => name !== "contains" || page.session.canReadBodies).map(
    ([name, label, placeholder]) => h("label", label, renderInput({ name, placeholder, value: page.params[name] })),
  );
  return h("form.row", { onsubmit }, inputs, h("button.primary", "Search"));
}

const renderInput = (attributes) =>
  h("input", { autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...attributes });

function renderResults(page, search) {
  const columns = [
    [
      "Message",
      ({ id, node }) => h("span.id", renderLink(page.buildHref("messages", id, { on: node }), id)),
      "name",
    ],
    ["Node", (message) => renderName(message.node), "text"],
    ["Queue", (message) => renderName(isOutgoing(message) ? `to ${message.destination}` : message.queue), "text"],
    ["Status", (message) => renderBadge(getStatusSeverity(message.status), message.status)],
    ["Class", (message) => message.class && renderName(message.class), "text"],
    ["Dedupe key", (message) => message.dedupe_key && renderName(truncateText(message.dedupe_key, 60)), "text"],
    ["Age", (message) => page.formatElapsed(message.stored_at), "number"],
    ["Size", (message) => formatSize(message.size), "number"],
  ];
  const rows = search.messages.map((message, index) => ({ ...message, index }));
  const hasOmissions = search.gone.length > 0 || search.unsearched.length > 0 || search.unreadable > 0;
  return renderCard(
    "Results",
    renderSearchState(page, search),
    rows.length > 0 && renderTable(page, { rows, columns, key: (row) => row.index, total: false }),
    !rows.length &&
      search.isFinished &&
      renderEmptyState(`No stored message matches.${hasOmissions ? " Some messages could not be searched." : ""}`),
    !rows.length && search.isFinished && renderTypeHint(page.params.selector),
  );
}

/** If `selector` compares a header with digits, suggests the comparison with the other type: text or number. */
function renderTypeHint(selector) {
  const [, name, quote, digits] = selector?.match(NUMBER_COMPARISON) ?? [];
  return name && h("p.note", `A text header never equals a number. Try: ${name} = ${quote ? digits : `'${digits}'`}`);
}

const isOutgoing = (message) => message.destination && (message.sent_at || message.status === "awaiting_send");

function renderSearchState(page, search) {
  const { total = 0, node_count = 1, remaining_node_count = 0 } = search.lastReply ?? {};
  const searchedNodeCount = node_count - remaining_node_count - search.unsearched.length;
  const nodeText = node_count > 1 ? ` on ${formatNumber(searchedNodeCount)} of ${formatNumber(node_count)} nodes` : "";
  const summary = `${formatNumber(search.messages.length)} found, of ${formatNumber(search.scanned)} searched${nodeText}`;
  if (search.isFinished) return h("p.total", `${summary}.`);
  if (search.abortController) {
    const [value, max] = node_count > 1 ? [node_count - remaining_node_count, node_count] : [search.scanned, total];
    return [
      renderProgress(`Searching: ${summary}`, search.lastReply && value, max),
      h("div.actions", h("button", { onclick: () => search.abortController?.abort() }, "Stop")),
    ];
  }
  const canContinue = !search.error || search.error.isTransient;
  return [
    search.lastReply && h("p.total", `${summary}. The search is not finished.`),
    search.error && h("p", { role: "alert" }, truncateText(search.error.message, 600)),
    canContinue && h("div.actions", h("button", { onclick: () => continueSearch(page) }, "Continue the search")),
  ];
}

function renderOmissions(page, { unsearched, gone, unreadable }) {
  const notes = [
    ...unsearched.map(({ node, reason }) => [node, `The node could not be searched: ${truncateText(reason)}`]),
    ...(unreadable ? [[formatCount(unreadable, "message"), "Damaged, or not decompressible."]] : []),
    ...gone.map(({ node, queue, until }) =>
      until
        ? [`${node} to ${queue}`, `The bodies of messages sent until ${formatDateTime(until)} are gone from history.`]
        : [`${queue}@${node}`, "The bodies of messages that have left it are gone. A node that sent them keeps them."],
    ),
  ];
  const [visibleNotes, moreButton] = limitItems(page, "omissions", notes, MAX_NOTES);
  return (
    notes.length > 0 &&
    renderCard(
      "Not searched",
      renderFields(visibleNotes),
      moreButton,
      h("p.note", renderLink(page.buildHref("trace"), "Trace"), " finds any message by its id or dedupe key."),
    )
  );
}

function renderResendForm(page, search) {
  if (!page.session.canOperate || !search.messages.length) return null;
  const nodes = [...new Set(search.messages.map((message) => message.node))];
  const { resend } = page.state;
  const onsubmit = (event) => {
    event.preventDefault();
    const { node, to } = Object.fromEntries(new FormData(event.target));
    if (!page.state.resend?.isRunning) startResend(page, node, to.trim());
  };
  return renderCard(
    "Resend",
    h("p.note", "Copies every match on one node to a queue, under a new id and with no dedupe key."),
    h(
      "form.row",
      { onsubmit },
      h("label", "From node", h("select", { name: "node" }, nodes.map((node) => h("option", { key: node }, node)))),
      h("label", "To queue", renderInput({ name: "to", required: true, placeholder: "QUEUE or QUEUE@NODE" })),
      h("button", { "aria-disabled": resend?.isRunning && "true" }, "Resend"),
    ),
    resend && renderResendState(page, resend),
  );
}

function renderResendState(page, resend) {
  const { count, body, error } = resend;
  const summary = `${body.dry_run ? "Counted" : "Copied"} ${formatCount(count, "message")}`;
  if (resend.isRunning)
    return [
      renderProgress(summary, resend.scanned, Math.max(resend.total, resend.scanned, 1)),
      h("div.actions", h("button", { onclick: () => (resend.isStopped = true) }, "Stop resending")),
    ];
  if (body.dry_run) return h("p", { role: "status" }, error ?? "Nothing was copied.");
  return [
    h(
      "p",
      { role: "status" },
      `${summary} to ${body.to}.`,
      resend.unreadable > 0 && ` Could not read ${formatCount(resend.unreadable, "message")}.`,
      resend.next && ` The resend is not finished. ${error ?? ""}`,
    ),
    resend.next &&
      h("div.actions", h("button", { onclick: () => sendResendPages(page, resend) }, "Continue the resend")),
  ];
}

/** Counts the matches on `node`, and copies them once the operator has confirmed that number. */
async function startResend(page, node, to) {
  const createResend = (dry_run, next) => {
    const body = { ...getConditions(page), to, dry_run };
    const on = node === page.session.configSummary.node ? undefined : node;
    return (page.state.resend = { on, body, next, count: 0, scanned: 0, total: 0, unreadable: 0 });
  };
  const dryRun = createResend(true, null);
  await sendResendPages(page, dryRun);
  if (dryRun.error || dryRun.next || !dryRun.count) return;
  const confirmation = `Copy ${formatCount(dryRun.count, "message")} from ${node} to ${to}, as new messages?`;
  if (await confirmAction(confirmation, "Resend")) await sendResendPages(page, createResend(false, dryRun.firstCursor));
}

/** Sends the requests of `resend` from its cursor on. Repeating one that was not answered copies nothing twice. */
async function sendResendPages(page, resend) {
  if (resend.isRunning) return;
  Object.assign(resend, { isRunning: true, isStopped: false, error: null });
  page.rerender();
  try {
    do {
      const body = { ...resend.body, after: resend.next };
      const reply = await page.sendRequest("POST", "resend", { query: { on: resend.on }, body });
      for (const name of ["count", "scanned", "unreadable"]) resend[name] += reply[name];
      Object.assign(resend, { next: reply.next, total: reply.total, error: reply.error });
      resend.firstCursor ??= reply.next;
      page.rerender();
    } while (resend.next && !resend.error && !resend.isStopped && isOpen(page));
  } catch (error) {
    const isInDoubt = error.isTransient && !resend.body.dry_run;
    resend.error = error.message + (isInDoubt ? " The last request may have copied more." : "");
  }
  resend.isRunning = false;
  page.rerender();
  if (!isOpen(page) && !resend.body.dry_run) {
    const state = resend.next ? "The resend stopped when you left its page" : "The resend is finished";
    showNotification(`${state}: copied ${formatCount(resend.count, "message")}.`, resend.next ? "bad" : "ok");
  }
}
