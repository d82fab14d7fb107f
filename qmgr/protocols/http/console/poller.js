// Polls the node for one page's data, and tracks whether that data is stale.

/** A poll's cost to the node is proportional to its channels. A poll of a remote node also costs a commit. */
const POLL_INTERVAL_SECONDS = { minimum: 2, remote: 5, perChannel: 1 / 120 };
/** How long a poll may wait for its next response before the displayed data counts as stale. */
const STALE_AFTER_SECONDS = 5;

export class Poller {
  /** The latest result, and when it arrived by the node's clock. */
  data = null;
  updatedAt = null;
  /** Why `data` is stale, or null if it is current. */
  staleReason = null;
  /** The error that the node responded with. If it is set, `data` is null. */
  loadError = null;
  /** The `elapsedSeconds` and `responseCount` of a poll that has taken a second or more, and otherwise null. */
  progress = null;
  intervalSeconds = POLL_INTERVAL_SECONDS.minimum;
  #options;
  #abortController = new AbortController();
  #timer;
  #progressTimer;

  /** `loadData(signal, onResponse)` resolves to the data, which includes the node's `status`. */
  constructor({ loadData, getNodeTime, remote, onChange }) {
    this.#options = { loadData, getNodeTime, remote, onChange };
  }

  /** Starts a poll, and aborts any that is in flight. A hidden tab does not poll. */
  async refresh() {
    const { loadData, getNodeTime, remote, onChange } = this.#options;
    this.stop();
    const { signal } = (this.#abortController = new AbortController());
    if (
      document.hidden ||
      (this.updatedAt &&
        !this.staleReason &&
        getNodeTime() - this.updatedAt > (this.intervalSeconds + STALE_AFTER_SECONDS) * 1000)
    ) {
      this.#markStale({ code: "paused", message: "Updates pause while the page is hidden." });
    }
    if (document.hidden) return;
    try {
      const data = await loadData(signal, this.#trackProgress(signal));
      if (signal.aborted) return;
      Object.assign(this, { data, updatedAt: getNodeTime(), staleReason: null, loadError: null });
      const channelCount = Object.values(data.status.channels).reduce((sum, count) => sum + count, 0);
      this.intervalSeconds = Math.max(
        remote ? POLL_INTERVAL_SECONDS.remote : POLL_INTERVAL_SECONDS.minimum,
        Math.round(channelCount * POLL_INTERVAL_SECONDS.perChannel),
      );
    } catch (error) {
      if (signal.aborted) return;
      if (error.isTransient) Object.assign(this, { staleReason: error, loadError: null });
      else Object.assign(this, { data: null, updatedAt: null, staleReason: null, loadError: error });
    }
    this.stop();
    const isPartial = this.data?.isPartial && !this.staleReason;
    this.#timer = setTimeout(() => this.refresh(), isPartial ? 0 : this.intervalSeconds * 1000);
    onChange();
  }

  stop() {
    this.#abortController.abort();
    clearTimeout(this.#timer);
    clearInterval(this.#progressTimer);
    this.progress = null;
  }

  /** Starts the timers of one poll, and returns the function to call for each of its responses. */
  #trackProgress(signal) {
    const startTime = performance.now();
    let responseCount = 0;
    const slowReason = { code: "slow", message: `No response for ${STALE_AFTER_SECONDS}s.` };
    const restartStaleTimer = () => {
      clearTimeout(this.#timer);
      this.#timer = setTimeout(
        () => (this.staleReason?.code ?? "paused") === "paused" && this.#markStale(slowReason),
        STALE_AFTER_SECONDS * 1000,
      );
    };
    restartStaleTimer();
    this.#progressTimer = setInterval(() => {
      this.progress = { elapsedSeconds: Math.round((performance.now() - startTime) / 1000), responseCount };
      this.#options.onChange();
    }, 1000);
    return () => {
      if (signal.aborted) return;
      responseCount += 1;
      restartStaleTimer();
    };
  }

  #markStale(reason) {
    this.staleReason = reason;
    this.#options.onChange();
  }
}
