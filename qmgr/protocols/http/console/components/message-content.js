// Displays a message's headers and body.

import { downloadBody } from "../body-download.js";
import { decodeBase64, decodeText, formatHex, formatHexDump } from "../bytes.js";
import { showNotification } from "../dialogs.js";
import { h } from "../dom.js";
import { formatCount, formatSize, truncateText } from "../format.js";
import { renderEmptyState, renderFields } from "./layout.js";
import { isFromOldNode } from "./message-actions.js";
import { renderProgress } from "./progress.js";

const MAX_HEADER_LENGTH = 2000;

export function renderHeaders({ headers, binary_headers }) {
  const pairs = Object.entries(headers).map(([name, value]) => [
    name,
    binary_headers.includes(name) ? renderBinaryHeader(value) : renderJson(value),
  ]);
  return pairs.length ? renderFields(pairs) : renderEmptyState("None.");
}

const renderJson = (value) => truncateText(JSON.stringify(value), MAX_HEADER_LENGTH);

function renderBinaryHeader(value) {
  if (typeof value !== "string") return [h("span.tag", "binary values as base64"), " ", renderJson(value)];
  const bytes = decodeBase64(value);
  const text = decodeText(bytes);
  return [
    h("span.tag", `binary, ${formatCount(bytes.length, "byte")}`),
    h("p.id", truncateText(formatHex(bytes), MAX_HEADER_LENGTH)),
    text && h("p", h("span.note", "As UTF-8: "), renderJson(text)),
  ];
}

/** `message` has the start of its body, unless the token may not read bodies. */
export function renderBody(page, message) {
  if (!page.session.canReadBodies) return renderEmptyState("This token cannot read message bodies.");
  if (!message.size) return renderEmptyState("Empty.");
  const bytes = message.body == null ? decodeBase64(message.body_base64) : new TextEncoder().encode(message.body);
  if (!bytes.length) return renderEmptyState("It cannot be read.");
  const isTruncated = bytes.length < message.size;
  const text = decodeText(bytes, isTruncated);
  const isHex = text == null || (page.state.isHex ?? text.includes("\0"));
  const lineBytes = matchMedia("(max-width: 760px)").matches ? 8 : 16;
  return [
    h(
      "div.actions",
      text != null && renderFormatSwitch(page, isHex),
      !isFromOldNode(message) && renderDownload(page, message),
    ),
    isTruncated && h("p.note", `The first ${formatSize(bytes.length)} of ${formatSize(message.size)}.`),
    text == null && h("p.note", "It is not UTF-8, so this is hex."),
    h("pre.body", { tabindex: 0, class: isHex && "hex" }, isHex ? formatHexDump(bytes, lineBytes) : text),
  ];
}

function renderFormatSwitch(page, isHex) {
  return h("button", { onclick: () => page.saveState({ isHex: !isHex }) }, isHex ? "Show text" : "Show hex");
}

function renderDownload(page, { id, size }) {
  const { download } = page.state;
  if (download)
    return [
      h("button", { onclick: () => download.abortController.abort() }, "Cancel download"),
      renderProgress(`${formatSize(download.receivedBytes)} of ${formatSize(size)}`, download.receivedBytes, size),
    ];
  return [h("button", { onclick: () => startDownload(page, id) }, "Download")];
}

/** The download continues if the operator opens another page. */
async function startDownload(page, id) {
  const download = (page.state.download = { abortController: new AbortController(), receivedBytes: 0 });
  const signal = AbortSignal.any([download.abortController.signal, page.session.signal]);
  page.rerender();
  try {
    await downloadBody(page, id, signal, (receivedBytes) => {
      download.receivedBytes = receivedBytes;
      page.rerender();
    });
  } catch (error) {
    if (!signal.aborted) showNotification(`The body of ${id} was not saved. ${error.message}`, "bad");
  }
  page.state.download = null;
  page.rerender();
}
