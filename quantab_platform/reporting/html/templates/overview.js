"use strict";
const filter = document.getElementById("filter");

function narrow() {
  const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  const rows = [...document.querySelectorAll(".row")];
  for (const row of rows) {
    const text = row.dataset.words.toLowerCase();
    row.hidden = !words.every((word) => text.includes(word));
  }
  for (const group of document.querySelectorAll(".group")) {
    group.hidden = !group.querySelector(".row:not([hidden])");
    group.classList.toggle("narrowed", words.length > 0);
    for (const fold of group.querySelectorAll(".more")) fold.open = words.length > 0;
  }
  const matches = rows.filter((row) => !row.hidden).length;
  document.getElementById("matches").textContent = words.length ? `Showing ${matches} of ${rows.length}.` : "";
}

if (filter) {
  filter.hidden = false;
  filter.value = new URLSearchParams(location.search).get("q") ?? "";
  narrow();
  filter.addEventListener("input", () => {
    narrow();
    // In the address, a filter can be shared and outlives a reload.
    const address = new URL(location);
    address.search = filter.value ? new URLSearchParams({ q: filter.value }) : "";
    history.replaceState(null, "", address);
  });
}

// A page left open must not go on saying that nothing is wrong, nor be pulled from under its reader.
const IDLE_MS = 60_000;
let usedAt = Date.now();
for (const use of ["pointerdown", "keydown", "wheel"]) addEventListener(use, () => (usedAt = Date.now()));
function renew() {
  if (document.hidden || Date.now() - usedAt < IDLE_MS) return;
  usedAt = Date.now();
  location.reload();
}
setInterval(renew, 5_000);
document.addEventListener("visibilitychange", renew);
