// The console's entry point. It starts the session, and navigates between pages.

import { installDoubleClickFilter } from "./double-click-filter.js";
import { dismissNotification } from "./dialogs.js";
import { patchChildren } from "./dom.js";
import { escapeInvisible } from "./format.js";
import { renderAppShell } from "./app-shell.js";
import { handleKeyDown } from "./keyboard.js";
import { Page } from "./page.js";
import { parseLocation } from "./location.js";
import { findView } from "./sections.js";
import { clearSavedToken, getSavedToken, signIn } from "./session.js";
import { renderReconnecting, renderSignInForm } from "./views/sign-in.js";

const RESUME_RETRY_DELAY_MS = 2000;
const app = document.getElementById("app");
let session = null;

function startSession(newSession) {
  session?.close();
  session = newSession;
  navigate();
}

const submitToken = (secret) => signIn(secret).then(startSession, (error) => endSession(error.message));

/** Signs in with the saved token. It retries until the node accepts or rejects it, or the operator signs out. */
async function resumeSession() {
  const abortController = new AbortController();
  const { signal } = abortController;
  const signOut = () => {
    abortController.abort();
    endSession();
  };
  const secret = getSavedToken();
  patchChildren(app, [renderReconnecting(signOut)]);
  while (!signal.aborted) {
    try {
      return startSession(await signIn(secret, signal));
    } catch (error) {
      if (signal.aborted) return;
      if (error.code === "unauthorized") return endSession(error.message);
      patchChildren(app, [renderReconnecting(signOut, error.message)]);
    }
    await new Promise((resolve) => setTimeout(resolve, RESUME_RETRY_DELAY_MS));
  }
}

function endSession(reason) {
  session?.close();
  session = null;
  clearSavedToken();
  dismissNotification();
  document.getElementById("confirm-dialog").close();
  document.title = "Sign in · qmgr";
  patchChildren(app, [renderSignInForm(submitToken, reason)]);
  app.querySelector("input").focus();
}

function navigate() {
  if (!session) return;
  const pageLocation = parseLocation();
  session.page?.poller.stop();
  session.page = new Page(session, findView(pageLocation), pageLocation, renderApp);
  document.getElementById("confirm-dialog").close();
  renderApp();
  scrollTo(0, 0);
  app.querySelector("main").focus({ preventScroll: true });
  session.page.poller.refresh();
}

function renderApp() {
  if (!session) return;
  const { page } = session;
  const { loadError, staleReason, data } = page.poller;
  if (loadError?.code === "unauthorized") return endSession(loadError.message);
  const focusedElement = document.activeElement;
  patchChildren(app, [renderAppShell(page, () => endSession())]);
  if (!focusedElement.isConnected) app.querySelector("main").focus({ preventScroll: true });
  const problemCount = data?.status.problems.length;
  const titlePrefix = staleReason ? "(not current) " : problemCount ? `(${problemCount}) ` : "";
  document.title = escapeInvisible(`${titlePrefix}${page.name || page.view.title} · ${page.node} · qmgr`);
}

installDoubleClickFilter();
addEventListener("hashchange", navigate);
addEventListener("keydown", handleKeyDown);
document.addEventListener("visibilitychange", () => session?.page.poller.refresh());
if (getSavedToken()) resumeSession();
else endSession();
