// Comforts only: every page and button works without this file.
"use strict";

const root = document.documentElement;
try {
  // Before the first paint, so that the other theme never flashes.
  root.dataset.theme = localStorage.getItem("failwell-theme") || "";
} catch {
  // Storage is blocked, so the system's theme applies.
}

// The cookie has the token now, so keep it out of the history and of copied links.
const address = new URL(location.href);
address.searchParams.delete("token");
if (address.href !== location.href) history.replaceState(null, "", address);

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.setItem("failwell-theme", root.dataset.theme === system ? "" : root.dataset.theme);
}

function openLinkedStep() {
  const step = document.getElementById(location.hash.slice(1));
  if (step instanceof HTMLDetailsElement) step.open = true;
}

// A graph can be wider than the window.
function showWhatWentWrong() {
  const node =
    document.querySelector("[data-sought]") ??
    document.querySelector(".node:is(.failed, .lost, .stopped, .partial, .running)");
  const graph = node?.closest(".graph");
  graph?.scrollBy(node.getBoundingClientRect().right - graph.getBoundingClientRect().right + 8, 0);
}

addEventListener("hashchange", openLinkedStep);
// Back must show the filter of the list that it shows, and not what was typed there last.
addEventListener("pageshow", (event) => {
  if (event.persisted) for (const form of document.querySelectorAll(".filters, [role=search]")) form.reset();
});
addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input, select, textarea")) {
    event.preventDefault();
    document.getElementById("search").focus();
  }
});
addEventListener("DOMContentLoaded", () => {
  const theme = document.getElementById("theme");
  theme.hidden = false;
  theme.addEventListener("click", switchTheme);
  openLinkedStep();
  showWhatWentWrong();
});
