// Computes rates from the channels' counters. The node stores no time series, so the history starts with the
// session.

import { isSendingEnd } from "./severity.js";

/**
 * How long samples are retained. A rate needs two samples between `MIN_INTERVAL_MS` and `MAX_INTERVAL_MS` apart.
 */
export const RETENTION_MS = 600_000;
const [MIN_INTERVAL_MS, MAX_INTERVAL_MS] = [1000, 30_000];

export class ThroughputHistory {
  #series = new Map();

  recordChannels(node, channels) {
    for (const channel of channels) this.#addSample([node, "channel", channel.name], channel);
  }

  /** Records each channel and the node's totals. `channels` must be all of the node's channels. */
  recordAllChannels(node, channels) {
    this.recordChannels(node, channels);
    for (const direction of ["out", "in"]) {
      const directionChannels = channels.filter((channel) => isSendingEnd(channel) === (direction === "out"));
      const sumField = (field) => directionChannels.reduce((sum, channel) => sum + channel[field], 0);
      this.#addSample([node, direction], { messages: sumField("messages"), bytes: sumField("bytes") });
    }
  }

  /**
   * Returns intervals of `{from, to, messages, bytes}`, with rates per second. It omits gaps between samples, and
   * counter resets.
   */
  getRates(...key) {
    const samples = this.#series.get(JSON.stringify(key)) ?? [];
    return samples.slice(1).flatMap((sample, index) => {
      const previousSample = samples[index];
      const getRate = (field) =>
        ((sample[field] - previousSample[field]) * 1000) / (sample.time - previousSample.time);
      const interval = {
        from: previousSample.time,
        to: sample.time,
        messages: getRate("messages"),
        bytes: getRate("bytes"),
      };
      return sample.time - previousSample.time > MAX_INTERVAL_MS || interval.messages < 0 || interval.bytes < 0
        ? []
        : [interval];
    });
  }

  #addSample(key, { messages, bytes }) {
    const [seriesKey, time] = [JSON.stringify(key), performance.now()];
    const samples = this.#series.get(seriesKey) ?? [];
    if (time - samples.at(-1)?.time < MIN_INTERVAL_MS) return;
    this.#series.set(seriesKey, [
      ...samples.filter((sample) => time - sample.time < RETENTION_MS),
      { time, messages, bytes },
    ]);
  }
}
