// Downloads a message's body in ranges, so that a slow link shows progress and a failed range is repeated alone.

import { encodePath } from "./api.js";

/** The length of a range doubles if the last one took less than `TARGET_RANGE_MS`, and otherwise halves. */
const RANGE_BYTES = { minimum: 16 << 10, local: 8 << 20, remote: 256 << 10 };
const TARGET_RANGE_MS = 2000;
const MAX_ATTEMPTS = 4;
const RETRY_DELAY_MS = 1000;
const OBJECT_URL_LIFETIME_MS = 60_000;

/** Saves the body of the message `id` once all of it has arrived. `onProgress` gets the bytes received so far. */
export async function downloadBody(page, id, signal, onProgress) {
  const maxLength = page.on ? RANGE_BYTES.remote : RANGE_BYTES.local;
  const ranges = [];
  let [offset, length, failureCount] = [0, RANGE_BYTES.minimum, 0];
  for (;;) {
    const startTime = performance.now();
    let range;
    try {
      const query = { on: page.on, offset, length };
      range = await page.session.api.fetchBytes(encodePath`messages/${id}/body`, { query, signal });
    } catch (error) {
      if (signal.aborted || !error.isTransient || ++failureCount === MAX_ATTEMPTS) throw error;
      length = RANGE_BYTES.minimum;
      await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
      continue;
    }
    failureCount = 0;
    ranges.push(range.bytes);
    offset += range.bytes.byteLength;
    if (offset >= Number(range.headers.get("Qmgr-Size"))) return saveFile(ranges, getFileName(range.headers));
    onProgress(offset);
    const isFast = performance.now() - startTime < TARGET_RANGE_MS;
    length = isFast ? Math.min(length * 2, maxLength) : Math.max(length / 2, RANGE_BYTES.minimum);
  }
}

const getFileName = (headers) => headers.get("Content-Disposition").match(/filename="(.*)"/)[1];

/** An object URL has the console's origin, so its type must be one that no browser renders. */
function saveFile(ranges, fileName) {
  const href = URL.createObjectURL(new Blob(ranges, { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), OBJECT_URL_LIFETIME_MS);
}
