// The state of one open view, and the requests and actions that the view may use.

import { confirmAction, showNotification } from "./dialogs.js";
import { Poller } from "./poller.js";
import { formatInterval } from "./format.js";
import { buildHref } from "./location.js";

export class Page {
  /** The view's own state. Navigation discards it, except for the values that were passed to `saveState`. */
  state = { ...history.state };
  /** The number of actions that have ended. A view that caches a result discards it when this changes. */
  actionCount = 0;
  #pendingActions = new Set();

  constructor(session, view, { section, name, params }, rerender) {
    Object.assign(this, { session, view, section, name, params, rerender });
    /** The remote node that is displayed through the manager, or undefined for the local node. */
    this.on = view.isLocalOnly || params.on === session.configSummary.node ? undefined : params.on;
    this.poller = new Poller({
      loadData: (signal, onResponse) => this.#loadData(signal, onResponse),
      getNodeTime: () => session.api.getNodeTime(),
      remote: this.on,
      onChange: rerender,
    });
  }

  get node() {
    return this.on ?? this.session.configSummary.node;
  }

  get isManager() {
    return this.session.configSummary.managed_by === this.node && !this.on;
  }

  /** Whether `channel` links a remote node with its manager. The node refuses to stop such a channel remotely. */
  isRouteToManager(channel) {
    const { node, last_hops } = this.session.configSummary;
    return Boolean(this.on) && channel.peer === (Object.hasOwn(last_hops, this.on) ? last_hops[this.on] : node);
  }

  /** Adds `values` to `state`, and to the browser's history entry, from which Back and a reload restore them. */
  saveState(values) {
    Object.assign(this.state, values);
    this.rerender();
    history.replaceState({ ...history.state, ...values }, "");
  }

  buildHref(section, name, params) {
    return buildHref(section, name, { on: this.on, ...params });
  }

  /** Formats the time from `time` to the last update, so that ages stop advancing while the node does not respond. */
  formatElapsed(time) {
    return formatInterval(time, this.poller.updatedAt);
  }

  /** Sends a change, unless the data has become stale, as it may while a confirmation dialog is open. */
  async sendRequest(method, target, { query, body } = {}) {
    this.#requireCurrentData();
    return this.session.api.sendChange(method, target, { query: { on: this.on, ...query }, body });
  }

  /**
   * Calls `run` after the operator has accepted any `confirmation`, and shows the text that it returns or its error.
   * An action whose `name` is already in flight is ignored.
   */
  async runAction({ name, label, confirmation, run }) {
    if (this.#pendingActions.has(name)) return;
    this.#pendingActions.add(name);
    try {
      this.#requireCurrentData();
      if (confirmation && !(await confirmAction(confirmation, label))) return;
      showNotification(`Waiting for ${this.node}…`, "busy");
      showNotification(await run());
    } catch (error) {
      const advice = error.code === "no_response" ? " Check whether the action took effect." : "";
      showNotification(error.message + advice, "bad");
    } finally {
      this.#pendingActions.delete(name);
    }
    this.actionCount += 1;
    if (this.session.page === this) this.poller.refresh();
  }

  #requireCurrentData() {
    if (this.poller.staleReason) throw new Error(`No request was sent: ${this.node} is not responding.`);
  }

  async #loadData(signal, onResponse) {
    const { session, on } = this;
    const get = async (target, query) => {
      const value = await session.api.fetchJson(target, { query: { on, ...query }, signal });
      onResponse();
      return value;
    };
    const status = await get("status");
    if (!on) await session.refreshConfigSummary(status, get);
    return { status, ...(await this.view.loadData?.(get, this, status)) };
  }
}
