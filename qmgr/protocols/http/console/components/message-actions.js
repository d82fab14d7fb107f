// The buttons that retry, cancel and delete stored messages.

import { h } from "../dom.js";
import { formatCount, formatNumber } from "../format.js";
import { renderActionButton } from "./layout.js";

export const DEAD = "DEAD";
export const FAILED_STATUSES = ["error", "no_handler", "cancelled"];
const UNCHANGEABLE_STATUSES = ["processing", "processed", "sent"];
const PAST_TENSE = { retry: "Retried", move: "Sent on", cancel: "Cancelled", delete: "Deleted" };

/** Adds a unique `key` to each message, which identifies its copy when other rows are added or removed. */
export function addRowKeys(messages) {
  const groups = Map.groupBy(messages, getCopyKey);
  return messages.map((message) => {
    const key = getCopyKey(message);
    // A replay through a hop can leave one copy in a transmission queue twice.
    return { ...message, key: `${key} ${groups.get(key).indexOf(message)}` };
  });
}

const getCopyKey = ({ id, queue, destination, copy }) => JSON.stringify([id, queue, destination, copy]);

/** A 0.1.0 node lists messages with copy=null. It can neither select one copy nor return a range of a body. */
export const isFromOldNode = (message) => message.copy == null;

/** Renders one row's buttons. The node applies each to that copy only, and only in the state that the row shows. */
export function renderMessageActions(page, message) {
  const { id, queue, status, destination, copy, attempts, retry_at, deliver_at } = message;
  // A copy with `sent_at` is in history, and has the status that its destination reported.
  if (message.sent_at) return hasValidDestination(message) && renderResendButton(page, message);
  if (isFromOldNode(message) || UNCHANGEABLE_STATUSES.includes(status)) return null;
  const allowedActions = getAllowedActions(queue, status);
  allowedActions.retry ||= queue !== DEAD && Boolean(retry_at || (deliver_at && !destination));
  allowedActions.move &&= hasValidDestination(message);
  const description = `the message ${id}${destination ? ` for ${destination}` : ""}`;
  const selection = { queue, ids: [id], destination, copy, status, attempts };
  return renderButtons(page, allowedActions, "", id, description, selection);
}

const hasValidDestination = ({ destination, destination_error }) => Boolean(destination) && !destination_error;

/** Explains why a dead letter has no Retry button, or a copy in history no Resend button. */
export const renderDestinationError = ({ destination_error }) =>
  destination_error && h("p.note", `It cannot be sent to its destination now. ${destination_error}`);

function renderResendButton(page, { id, destination }) {
  const run = async () => {
    const { count, error } = await page.sendRequest("POST", "resend", { body: { to: destination, ids: [id] } });
    if (error) throw new Error(error);
    return `Copied ${formatCount(count, "message")} to ${destination}.`;
  };
  const confirmation =
    `Copy the message ${id} to ${destination} again? The copy gets a new id and no dedupe key, ` +
    "so it is processed even if this message was.";
  return renderActionButton(page, { label: "Resend", subject: id, key: destination, confirmation, run });
}

/** Explains why `messages` have no buttons of their own, if they are from a 0.1.0 node. */
export function renderOldNodeNote(page, messages) {
  if (!page.session.canOperate || !messages.some(isFromOldNode)) return null;
  return h(
    "p.note",
    `${page.node} runs qmgr 0.1.0, which cannot select one copy of a message. ` +
      "Upgrade it, or change every copy with the command qmgr message and its option --on.",
  );
}

/**
 * Renders the buttons for every message with `status`, or for the whole queue without one. They act on more rows than
 * `messages`, which are the displayed ones.
 */
export function renderBulkActions(page, queue, status, messages) {
  if (UNCHANGEABLE_STATUSES.includes(status) || (!FAILED_STATUSES.includes(status) && queue !== DEAD)) return null;
  const allowedActions = getAllowedActions(queue, status);
  allowedActions.move &&= messages.every(hasValidDestination);
  const description = `every message${status ? ` with the status ${status}` : ""}`;
  const subject = `in ${queue}${status ? `: ${status}` : ""}`;
  return renderButtons(page, allowedActions, " all", subject, description, { queue, status });
}

/** A dead-lettered message is retried by moving it to its original destination. */
function getAllowedActions(queue, status) {
  const [isDead, isFailed] = [queue === DEAD, FAILED_STATUSES.includes(status)];
  return {
    retry: isFailed && !isDead,
    move: isDead,
    cancel: status !== "cancelled",
    delete: isFailed || isDead,
  };
}

function renderButtons(page, allowedActions, suffix, subject, description, selection) {
  const fullDescription = `${description} in ${selection.queue} on ${page.node}`;
  const renderButton = (verb, label, confirmation) => {
    const body = { action: verb, ...selection };
    const run = async () => describeResult(verb, await page.sendRequest("POST", "messages", { body }));
    const key = JSON.stringify(selection);
    return allowedActions[verb] && renderActionButton(page, { label: label + suffix, subject, key, confirmation, run });
  };
  const retryConfirmation = suffix && `Retry ${fullDescription}?`;
  return [
    renderButton("retry", "Retry", retryConfirmation),
    renderButton("move", "Retry", retryConfirmation),
    renderButton(
      "cancel",
      "Cancel",
      `Cancel ${fullDescription}? An unsent message is deleted permanently. Any other is kept, and can be retried.`,
    ),
    renderButton("delete", "Delete", `Delete ${fullDescription} permanently?`),
  ];
}

function describeResult(verb, { count, pending, too_late }) {
  return [
    `${PAST_TENSE[verb]} ${formatCount(count, "message")}.`,
    pending && `${formatNumber(pending)} may have been sent already: the next connection resolves them.`,
    too_late && `Too late for ${formatNumber(too_late)}: being processed, sent or settled.`,
  ]
    .filter(Boolean)
    .join(" ");
}
