// Collects one page of a queue's messages. With a filter, the node scans only part of the queue for each request.

import { encodePath } from "./api.js";

const PAGE_SIZE = 50;

export class MessageScan {
  messages = [];
  /** The cursors of the adjacent pages, or null at that end. */
  next = null;
  previous = null;
  /** The number of messages with `status`, whatever the filters. Null from a 0.1.0 node. */
  total = null;
  scannedCount = 0;
  unreadableCount = 0;
  isComplete = false;
  #path;
  #query;
  #isStarted = false;

  /** `query` has the endpoint's filters, and `after` or `before`. */
  constructor(queue, query) {
    this.status = query.status;
    this.#path = encodePath`queues/${queue}/messages`;
    this.#query = query;
  }

  /** Sends the next request. If it fails, a later call continues from the same position. */
  async fetchNext(get) {
    const isBackward = Boolean(this.#query.before);
    const reply = await get(this.#path, { ...this.#query, limit: PAGE_SIZE - this.messages.length });
    const cursor = isBackward ? reply.previous : reply.next;
    this.messages = isBackward ? [...reply.messages, ...this.messages] : [...this.messages, ...reply.messages];
    if (isBackward || !this.#isStarted) this.previous = reply.previous;
    if (!isBackward || !this.#isStarted) this.next = reply.next;
    this.total = reply.total;
    this.scannedCount += reply.scanned ?? 0;
    this.unreadableCount += reply.unreadable ?? 0;
    this.isComplete = !cursor || this.messages.length >= PAGE_SIZE;
    this.#query = { ...this.#query, [isBackward ? "before" : "after"]: cursor };
    this.#isStarted = true;
  }
}
