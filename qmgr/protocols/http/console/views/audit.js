// The node's audit log: who changed what, and when. The filter and the page are in the URL, so Back restores them.

import { h } from "../dom.js";
import { renderAuditTable } from "../components/audit-table.js";
import { renderHeading } from "../components/layout.js";

const PAGE_SIZE = 50;

export const title = "Audit";

export async function loadData(get, page) {
  const { text, message, before } = page.params;
  return { auditPage: await get("audit", { text, message, before, limit: PAGE_SIZE }) };
}

export function render({ auditPage: { records, next } }, page) {
  const { text, message, before } = page.params;
  const onsubmit = (event) => {
    event.preventDefault();
    const value = new FormData(event.target).get("text").trim();
    const isMessageId = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/i.test(value);
    location.hash = page.buildHref("audit", null, { [isMessageId ? "message" : "text"]: value || null });
  };
  const label = "User, action, queue or message id";
  const renderPageLink = (name, number) =>
    h("a", { href: page.buildHref("audit", null, { text, message, before: number }) }, name);
  return [
    renderHeading(
      title,
      h(
        "form.row",
        { onsubmit, key: text ?? message ?? "" },
        h("input.filter", {
          type: "search",
          name: "text",
          "aria-label": label,
          placeholder: "Text or message id",
          maxlength: 256,
          value: text ?? message,
        }),
        h("button", "Filter"),
      ),
    ),
    h(
      "section.card",
      renderAuditTable(page, records, "No audit record matches."),
      (before || next != null) &&
        h("p", before && renderPageLink("Newest", null), " ", next != null && renderPageLink("Older", next)),
    ),
  ];
}
