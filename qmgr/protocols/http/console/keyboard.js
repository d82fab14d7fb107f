// Keyboard shortcuts: "/" focuses the page's search input, and the arrow keys move among the fleet's tiles.

export function handleKeyDown(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input")) return;
  const focusTarget =
    event.key === "/" ? document.querySelector("main input") : findAdjacentTile(event.target, event.key);
  if (!focusTarget) return;
  event.preventDefault();
  focusTarget.focus();
}

function findAdjacentTile(tile, key) {
  if (!tile.matches(".tile")) return null;
  const tiles = [...tile.parentNode.querySelectorAll(".tile")];
  const index = tiles.indexOf(tile);
  if (key === "ArrowDown") return findNearestTile(tile, tiles.slice(index + 1));
  if (key === "ArrowUp") return findNearestTile(tile, tiles.slice(0, index).reverse());
  return { ArrowLeft: tiles[index - 1], ArrowRight: tiles[index + 1], Home: tiles[0], End: tiles.at(-1) }[key];
}

/** Returns the horizontally nearest of `tiles` in their first row that is not the row of `tile`. */
function findNearestTile(tile, tiles) {
  const top = tiles.find((candidate) => candidate.offsetTop !== tile.offsetTop)?.offsetTop;
  const getDistance = (candidate) => Math.abs(candidate.offsetLeft - tile.offsetLeft);
  return tiles.filter((candidate) => candidate.offsetTop === top).sort((a, b) => getDistance(a) - getDistance(b))[0];
}
