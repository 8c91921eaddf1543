// A click on a heading sorts its table: figures largest first, names from A, and again for the reverse.
for (const heading of document.querySelectorAll("th")) {
  heading.addEventListener("click", () => {
    const body = heading.closest("table").tBodies[0];
    const isNumber = heading.classList.contains("number");
    const sorted = heading.getAttribute("aria-sort");
    const descending = sorted ? sorted === "ascending" : isNumber;
    const names = new Intl.Collator(undefined, { numeric: true });
    const key = (row) => {
      const cell = row.cells[heading.cellIndex];
      return isNumber ? Number(cell.dataset.value ?? -Number.MAX_VALUE) : cell.textContent;
    };
    const order = (a, b) => (isNumber ? key(a) - key(b) : names.compare(key(a), key(b)));
    for (const row of [...body.rows].sort((a, b) => (descending ? order(b, a) : order(a, b)))) body.append(row);
    for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  });
}
