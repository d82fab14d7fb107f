// The signed-in session. The token is kept in this tab's sessionStorage, and is sent only in the Authorization
// header.

import { Api, ApiError } from "./api.js";
import { ThroughputHistory } from "./throughput.js";

const STORAGE_KEY = "qmgr-token";

export const getSavedToken = () => sessionStorage.getItem(STORAGE_KEY);
export const clearSavedToken = () => sessionStorage.removeItem(STORAGE_KEY);

/**
 * Verifies and saves `secret`, and resolves to a new session. Throws `ApiError` if the console cannot use the
 * token.
 */
export async function signIn(secret, signal) {
  if (!/^[!-~]+$/.test(secret))
    throw new ApiError("unauthorized", "Invalid token. Paste the complete token, and no other text.");
  const api = new Api(secret);
  const token = await api.fetchJson("token", { signal });
  if (token.scope === "system") {
    throw new ApiError(
      "forbidden",
      `That is the token of the system ${token.system}. The console needs one created with --read or --operate.`,
    );
  }
  const configSummary = await api.fetchJson("nodes/self", { signal });
  sessionStorage.setItem(STORAGE_KEY, secret);
  return new Session(api, token, configSummary);
}

class Session {
  throughput = new ThroughputHistory();
  page = null;
  #abortController = new AbortController();
  /** It is aborted when the session ends. */
  signal = this.#abortController.signal;

  constructor(api, token, configSummary) {
    Object.assign(this, { api, token, configSummary });
    this.canOperate = token.scope === "operate";
    this.canReadBodies = !token.no_bodies;
  }

  close() {
    this.page?.poller.stop();
    this.#abortController.abort();
  }

  /** Fetches the config summary again if the node's config digest has changed. */
  async refreshConfigSummary(status, get) {
    if (status.config_digest !== this.configSummary.config_digest) this.configSummary = await get("nodes/self");
  }
}
