// NaN counts as the largest number. What was not measured always comes last.
const SPECIAL = { nan: Infinity, inf: Number.MAX_VALUE, "-inf": -Infinity };

function compareCells(a, b, direction) {
  if (a.dataset.value === undefined) {
    return direction * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
  }
  if (!a.dataset.value || !b.dataset.value) {
    return !a.dataset.value - !b.dataset.value;
  }
  const [x, y] = [a, b].map((cell) => SPECIAL[cell.dataset.value] ?? Number(cell.dataset.value));
  return direction * ((x > y) - (x < y));
}

for (const header of document.querySelectorAll("th")) {
  header.addEventListener("click", () => {
    const ascending = header.getAttribute("aria-sort") !== "ascending";
    const body = header.closest("table").tBodies[0];
    const column = header.cellIndex;
    for (const other of header.parentElement.children) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", ascending ? "ascending" : "descending");
    body.append(...[...body.rows].sort((a, b) => compareCells(a.cells[column], b.cells[column], ascending ? 1 : -1)));
  });
}
