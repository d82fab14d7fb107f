// Reloads the page if one of its scripts or style sheets fails to load, which would leave it blank or unstyled. This
// is a classic script with no imports, so that it does not depend on the requests that it guards.

{
  const RETRY_DELAY_MS = 2000;
  let isReloadPending = false;

  /** A reload while the node is unavailable would show the browser's own error page, which does not retry. */
  const reloadWhenAvailable = async () => {
    const response = await fetch(location.pathname, { signal: AbortSignal.timeout(10_000) }).catch(() => null);
    if (response?.ok) location.reload();
    else setTimeout(reloadWhenAvailable, RETRY_DELAY_MS);
  };

  const handleLoadError = ({ target }) => {
    if (isReloadPending || !target.matches?.("script, link[rel=stylesheet]")) return;
    isReloadPending = true;
    setTimeout(reloadWhenAvailable, RETRY_DELAY_MS);
  };

  addEventListener("error", handleLoadError, { capture: true });
}
