// Discards the second click of a double click on a button. The first click can re-sort a table, remove a row, or open
// or close a dialog, so the second one may hit a control that the operator has never seen.

/** A touch screen or a remote desktop may report a double click as two single clicks, this close in time and space. */
const DOUBLE_CLICK_INTERVAL_MS = 500;
const DOUBLE_CLICK_DISTANCE_PX = 8;

let lastButtonClick = null;

/** Installs the filter in the capture phase, so that it covers every button, form and dialog. */
export function installDoubleClickFilter() {
  addEventListener("click", filterClick, { capture: true });
  addEventListener("input", resetLastClick, { capture: true });
  addEventListener("keydown", resetLastClick, { capture: true });
}

/** Two clicks are separate if the operator has typed between them. Enter and Space are themselves clicks. */
function resetLastClick({ key }) {
  if (key !== "Enter" && key !== " ") lastButtonClick = null;
}

function filterClick(event) {
  const control = event.target.closest("button, a");
  if (!control) return;
  const isButton = control.matches("button");
  if ((isButton && event.detail > 1) || repeatsLastClick(event)) {
    event.preventDefault();
    event.stopPropagation();
  } else {
    lastButtonClick = isButton ? event : null;
  }
}

function repeatsLastClick(event) {
  const lastClick = lastButtonClick;
  if (!lastClick || event.timeStamp - lastClick.timeStamp > DOUBLE_CLICK_INTERVAL_MS) return false;
  // A click from the keyboard has detail=0 and no coordinates.
  if (event.detail === 0) return event.target === lastClick.target;
  return Math.hypot(event.clientX - lastClick.clientX, event.clientY - lastClick.clientY) <= DOUBLE_CLICK_DISTANCE_PX;
}
