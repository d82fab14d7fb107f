// Calls the node's HTTP API.

/** A node waits 15 s for another node's reply, and 3 s for a fleet's traces, so these timeouts are longer. */
const TIMEOUT_SECONDS = { local: 10, remote: 20, write: 60 };
/** The node refuses a change that reaches it later than this after the operator's click. */
const CHANGE_DEADLINE_SECONDS = 10;
/** A standby responds with node_not_running. */
const TRANSIENT_CODES = new Set(["no_response", "timed_out", "unreachable", "node_not_running", "quota_exceeded"]);

/** `code` is the API's error code, or "no_response" if the node did not respond. */
export class ApiError extends Error {
  constructor(code, text) {
    super(text);
    this.code = code;
  }

  /** Whether the same request may succeed later. */
  get isTransient() {
    return TRANSIENT_CODES.has(this.code);
  }
}

/** A template tag that percent-encodes each value as one path segment. */
export function encodePath(literals, ...names) {
  if (names.some((name) => name === "." || name === "..")) {
    // The browser would resolve a dot segment, even a percent-encoded one, and so call another endpoint.
    throw new ApiError("bad_request", 'A browser cannot send "." or ".." as a name. Use the command line for it.');
  }
  return String.raw(literals, ...names.map((name) => encodeURIComponent(name.toWellFormed())));
}

/** Returns the query string of `values`, without those that are null or undefined. */
export const buildQuery = (values) => new URLSearchParams(Object.entries(values).filter(([, value]) => value != null));

/** A client of the API that authenticates with one token. */
export class Api {
  #token;
  #clockSkewMs = 0;

  constructor(token) {
    this.#token = token;
  }

  /**
   * Returns the time in milliseconds by the node's clock, so that ages are correct when the browser's clock is not.
   */
  getNodeTime() {
    return Date.now() + this.#clockSkewMs;
  }

  /** Gets `/v1/TARGET` and returns the JSON response, or throws `ApiError`. */
  async fetchJson(target, options) {
    return parseJson(await this.#send("GET", target, options));
  }

  /** Gets `/v1/TARGET` and returns the response's `bytes` and `headers`, or throws `ApiError`. */
  async fetchBytes(target, options) {
    const response = await this.#send("GET", target, options);
    if (response.headers.get("Content-Type") !== "application/octet-stream") throw createForeignResponseError(response);
    return response;
  }

  /**
   * Sends a request that changes state, and returns the JSON response, or null if it has none.
   *
   * A browser cannot recall a request that waits in a stalled connection or for a suspended node. The request
   * therefore has a deadline, which is computed from a reading of the node's own clock.
   */
  async sendChange(method, target, options) {
    const startTime = performance.now();
    const { time } = await this.fetchJson("nodes/self").catch((error) => {
      throw error.isTransient ? new ApiError("not_sent", `No request was sent. ${error.message}`) : error;
    });
    const deadline = time + CHANGE_DEADLINE_SECONDS - (performance.now() - startTime) / 1000;
    return parseJson(await this.#send(method, target, { ...options, headers: { "Qmgr-Deadline": deadline } }));
  }

  async #send(method, target, { query = {}, body, signal, headers } = {}) {
    const timeoutSeconds = TIMEOUT_SECONDS[method !== "GET" ? "write" : query.on ? "remote" : "local"];
    let response, bytes;
    try {
      response = await fetch(`v1/${target}?${buildQuery(query)}`, {
        method,
        headers: { Authorization: `Bearer ${this.#token}`, ...headers },
        body: body && JSON.stringify(body),
        signal: AbortSignal.any([AbortSignal.timeout(timeoutSeconds * 1000), signal].filter(Boolean)),
      });
      bytes = await response.arrayBuffer();
    } catch (error) {
      throw new ApiError(
        "no_response",
        error.name === "TimeoutError" ? `No response within ${timeoutSeconds}s.` : "The connection failed.",
      );
    }
    const result = { status: response.status, headers: response.headers, bytes };
    if (!response.ok) {
      const { code, detail } = parseJson(result) ?? {};
      throw typeof code === "string" && detail ? new ApiError(code, detail) : createForeignResponseError(result);
    }
    // The Date header is truncated to whole seconds, so it cannot show a smaller skew.
    const skewMs = Date.parse(response.headers.get("Date")) + 500 - Date.now();
    this.#clockSkewMs = Math.abs(skewMs) > 2000 ? skewMs : 0;
    return result;
  }
}

/** A proxy or a load balancer responds in the node's place when it cannot reach the node. */
const createForeignResponseError = ({ status }) =>
  new ApiError("no_response", `The response, with status ${status}, is not from the node.`);

function parseJson(response) {
  if (response.status === 204) return null;
  try {
    return JSON.parse(new TextDecoder().decode(response.bytes), preserveLargeInteger);
  } catch {
    throw createForeignResponseError(response);
  }
}

/** A JSON reviver that preserves a 64-bit integer in a message's headers, which a Number would round. */
function preserveLargeInteger(key, value, context) {
  return Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(context.source) : value;
}
