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
address.searchParams.delete("did");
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
  const node = document.querySelector(".node:is(.failed, .lost, .stopped, .running)");
  const graph = node?.closest(".graph");
  graph?.scrollBy(node.getBoundingClientRect().right - graph.getBoundingClientRect().right + 8, 0);
}

// Keeps a running run or bulk action up to date, and loads its page anew when it ends.
async function follow(region) {
  const busy = document.hidden || !getSelection().isCollapsed;
  const response = busy ? null : await fetch(region.dataset.live).catch(() => null);
  if (response?.ok) {
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const fresh = page.querySelector("[data-live]");
    if (!fresh) return location.replace(region.dataset.live);
    if (!region.querySelector(":focus-visible")) replace(region, fresh);
  }
  setTimeout(follow, 1000, region);
}

function replace(region, fresh) {
  for (const step of fresh.querySelectorAll("details[id]")) {
    step.open = document.getElementById(step.id)?.open ?? step.open;
  }
  const scrolled = region.querySelector(".graph")?.scrollLeft;
  region.replaceChildren(...fresh.childNodes);
  region.querySelector(".graph")?.scrollTo(scrolled, 0);
}

addEventListener("hashchange", openLinkedStep);
addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input, select")) {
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
  const region = document.querySelector("[data-live]");
  if (region) setTimeout(follow, 500, region);
});
