// The form that asks for a token, and the page that is shown while a saved token is verified.

import { h } from "../dom.js";
import { truncateText } from "../format.js";
import { renderProgress } from "../components/progress.js";

const renderBrand = () => h("h1.brand", h("img", { src: "console/icon.svg", alt: "" }), "qmgr");

export function renderReconnecting(signOut, errorMessage) {
  return h(
    "main.sign-in",
    { key: "reconnecting", "aria-busy": "true" },
    errorMessage &&
      h(
        "div.card",
        renderBrand(),
        h("p.error-message", { role: "alert" }, truncateText(errorMessage, 500)),
        renderProgress("You are still signed in. The console keeps retrying."),
        h("button", { onclick: signOut }, "Sign out"),
      ),
  );
}

export function renderSignInForm(onSignIn, errorMessage) {
  const onsubmit = (event) => {
    event.preventDefault();
    onSignIn(event.target.querySelector("input").value.trim());
  };
  // The input has no name, so the browser can never submit the token in a URL.
  return h(
    "main.sign-in",
    { key: "sign-in" },
    h(
      "form.card",
      { onsubmit },
      renderBrand(),
      h("label", "Token", h("input", { type: "password", required: true, autocomplete: "current-password" })),
      h("p.error-message", { role: "alert" }, errorMessage),
      h("button.primary", "Sign in"),
      h("p.note", "Create one on this node, with --read instead of --operate for read-only access:"),
      h("code", "qmgr token create NAME --operate"),
    ),
  );
}
