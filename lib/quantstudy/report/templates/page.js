for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => {
    const header = button.parentElement, body = header.closest("table").tBodies[0];
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    for (const other of header.parentElement.cells) other.ariaSort = null;
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const cell = row => row.cells[header.cellIndex], number = row => parseFloat(cell(row).dataset.number);
    body.append(...[...body.rows].sort((a, b) =>
      isNaN(number(a)) - isNaN(number(b))  // cells without a number go last, either way
      || sign * (number(a) - number(b) || cell(a).textContent.localeCompare(cell(b).textContent))));
  });
}
for (const command of document.querySelectorAll("pre.command")) {
  const button = Object.assign(document.createElement("button"), {className: "copy", textContent: "Copy"});
  button.addEventListener("click", async () => {
    getSelection().selectAllChildren(command);  // for a browser that refuses the clipboard
    await navigator.clipboard?.writeText(command.textContent);
    button.textContent = "Copied";
  });
  command.before(button);
}
