// Plots rates over time.

import { h } from "../dom.js";
import { formatDuration, formatNumber, formatSize } from "../format.js";
import { RETENTION_MS } from "../throughput.js";

const TIME_SPANS_MS = [30_000, 60_000, 120_000, 300_000, RETENTION_MS];
const RATE_FORMATTERS = {
  messages: (value) => `${formatNumber(value < 10 ? value : Math.round(value))} msg/s`,
  bytes: (value) => `${formatSize(value)}/s`,
};

/**
 * Each of `lines` has a `label`, and `intervals` from `ThroughputHistory.getRates`. `field` is "messages" or
 * "bytes".
 */
export function renderPlot(lines, field) {
  const intervals = lines.flatMap((line) => line.intervals);
  const endTime = Math.max(...intervals.map((interval) => interval.to));
  const span =
    TIME_SPANS_MS.find((candidate) => intervals.every((interval) => endTime - interval.from <= candidate)) ??
    RETENTION_MS;
  const axisMaximum = getAxisMaximum(Math.max(1, ...intervals.map((interval) => interval[field])), field);
  const getX = (time) => Math.max(0, 100 - ((endTime - time) / span) * 100).toFixed(2);
  const getY = (interval) => (100 - (interval[field] / axisMaximum) * 100).toFixed(2);
  const formatLatestRate = ({ intervals }) =>
    intervals.length ? RATE_FORMATTERS[field](intervals.at(-1)[field]) : "measuring…";
  const renderSeries = (line, index) => {
    const segments = splitAtGaps(line.intervals).map((segment) => {
      const points = segment.map((interval) => `L${getX(interval.to)} ${getY(interval)}`).join("");
      return { from: getX(segment[0].from), pathTail: `${getY(segment[0])}${points}` };
    });
    return h(
      "g",
      { class: `line${index}` },
      h("path.area", { d: segments.map(({ from, pathTail }) => `M${from} 100V${pathTail}V100Z`).join("") }),
      h("path.stroke", { d: segments.map(({ from, pathTail }) => `M${from} ${pathTail}`).join("") }),
    );
  };
  return h(
    "figure.plot",
    h(
      "figcaption",
      lines.map((line, index) =>
        h("span", { class: `line${index}` }, `${line.label} `, h("b", formatLatestRate(line))),
      ),
    ),
    h("div.axis", RATE_FORMATTERS[field](axisMaximum)),
    h(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": `A plot of ${field} a second` },
      h("path.grid", { d: "M0 0H100M0 50H100M0 100H100" }),
      lines.map(renderSeries),
    ),
    h("div.axis", h("span", `−${formatDuration(span / 1000)}`), h("span", "latest")),
  );
}

function getAxisMaximum(value, field) {
  const unit = field === "bytes" ? 1024 ** Math.floor(Math.log2(value) / 10) : 1;
  const power = unit * 10 ** Math.floor(Math.log10(value / unit));
  return power * ([1, 2, 3, 5].find((factor) => factor * power >= value) ?? 10);
}

function splitAtGaps(intervals) {
  const segments = [];
  for (const interval of intervals) {
    if (segments.at(-1)?.at(-1).to === interval.from) segments.at(-1).push(interval);
    else segments.push([interval]);
  }
  return segments;
}
