// Hides whatever has a data-round, data-arm, data-test or data-state other than the chosen one.
// The choice lives in the address, so it survives a reload.
const selects = [...document.querySelectorAll("#filters select")];

function applyFilters() {
  const chosen = selects.filter((select) => select.value);
  for (const element of document.querySelectorAll("[data-round], [data-arm], [data-test], [data-state]")) {
    element.hidden = chosen.some(({ name, value }) => name in element.dataset && element.dataset[name] !== value);
  }
  const shown = document.querySelectorAll("#runs tbody tr:not([hidden])").length;
  document.getElementById("shown").textContent = chosen.length ? `Runs shown: ${shown}` : "";
  history.replaceState(null, "", "#" + new URLSearchParams(chosen.map(({ name, value }) => [name, value])));
}

const saved = new URLSearchParams(location.hash.slice(1));
for (const select of selects) {
  const value = saved.get(select.name);
  // No run may be in the chosen state just now; the choice stands all the same.
  if (value && ![...select.options].some((option) => option.value === value)) select.add(new Option(value, value));
  select.value = value ?? "";
  select.addEventListener("change", applyFilters);
}
if (saved.size) applyFilters();
