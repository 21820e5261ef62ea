// Sorts the object table: the first column in natural order, and the others numerically.
const table = document.getElementById("objects");
const compareNames = new Intl.Collator(undefined, { numeric: true }).compare;
const compareNumbers = (a, b) => a - b;
for (const button of table.querySelectorAll("button")) {
  button.addEventListener("click", () => {
    const header = button.parentElement;
    const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    table.querySelector("[aria-sort]")?.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const getText = (row) => row.cells[header.cellIndex].textContent;
    const compareCells = header.cellIndex === 0 ? compareNames : compareNumbers;
    const rows = [...table.tBodies[0].rows];
    rows.sort((a, b) => sign * compareCells(getText(a), getText(b)));
    table.tBodies[0].append(...rows);
  });
}

for (const gallery of document.querySelectorAll(".gallery")) {
  gallery.addEventListener("click", () => gallery.classList.toggle("large"));
}
