// Converts binary values for display.

export const decodeBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
export const formatHex = (bytes) => Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join(" ");

/** Returns null if `bytes` is not UTF-8. With `isTruncated`, it may end inside a character. */
export function decodeText(bytes, isTruncated = false) {
  try {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytes, { stream: isTruncated });
  } catch {
    return null;
  }
}

/** Formats `bytes` as lines of an offset, `lineBytes` bytes in hex, and the same bytes as ASCII. */
export function formatHexDump(bytes, lineBytes) {
  const formatLine = (_, index) => {
    const offset = index * lineBytes;
    const line = bytes.subarray(offset, offset + lineBytes);
    const ascii = String.fromCharCode(...line).replace(/[^ -~]/g, ".");
    return `${offset.toString(16).padStart(4, "0")}  ${formatHex(line).padEnd(lineBytes * 3)} ${ascii}`;
  };
  return Array.from({ length: Math.ceil(bytes.length / lineBytes) }, formatLine).join("\n");
}
