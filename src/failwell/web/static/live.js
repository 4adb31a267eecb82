// Keeps a page current, or says that it is not. It changes only what differs, and never what the
// reader has opened or selected.
"use strict";

(() => {
  // In milliseconds: the pace of a page on which something is under way, and of any other; when
  // an answer is overdue, and when it is given up.
  const QUICK = 1000, SLOW = 4000, OVERDUE = 4000, GIVE_UP = 30000;

  const main = () => document.getElementById("main");
  const opened = new WeakSet();
  let updated = new Date(), held = false, asking = false, timer;

  // Where the page's next version is, if it has any.
  function source() {
    const address = main().dataset.source || main().querySelector("[data-live]")?.dataset.live;
    if (!address) return null;
    const url = new URL(address, location.href);
    for (const step of [...main().querySelectorAll(".steps > [open]")].slice(0, 100)) {
      url.searchParams.append("open", step.id);
    }
    return url;
  }

  function tell(state, label, warning = "") {
    const status = document.getElementById("currency"), banner = document.getElementById("outdated");
    status.className = `badge ${state}`;
    banner.className = `notice ${state}`;
    if (status.textContent !== label) status.textContent = label;
    if (banner.textContent !== warning) banner.textContent = warning;
  }

  const clock = () => `${updated.toISOString().slice(11, 19)} UTC`;
  const warn = (why) => tell("failed", "Not current", `This page is as it was at ${clock()}. ${why}`);

  function isSelected(node) {
    const selection = getSelection();
    return !selection.isCollapsed && selection.containsNode(node, true);
  }

  // One that only goes elsewhere on the page stays open there.
  function isInUse(node, page) {
    const all = node instanceof Element ? [node, ...node.querySelectorAll("details")] : [];
    return isSelected(node) || all.some((one) => opened.has(one) && !page.has(one.id));
  }

  // A button never turns into another one under the reader's hand.
  function keyOf(node) {
    const [id, ...rest] = ["id", "name", "action", "href"].map((name) => node.getAttribute?.(name));
    return `${node.nodeName} ${id ?? rest.join().split("?")[0]}`;
  }

  function patch(old, fresh, page) {
    if (old.isEqualNode(fresh)) return;
    if (!(old instanceof Element)) {
      if (!isSelected(old)) old.data = fresh.data;
      else held ||= old.data.trim() !== fresh.data.trim();
      return;
    }
    if (old.matches("form:has(input:focus, select:focus)")) return;
    for (const name of old.getAttributeNames()) {
      if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (name !== "open" && old.getAttribute(name) !== value) old.setAttribute(name, value);
    }
    patchChildren(old, fresh, page);
  }

  function patchChildren(parent, fresh, page) {
    const spare = new Map(), staying = new Set();
    for (const node of parent.childNodes) {
      if (!spare.has(keyOf(node))) spare.set(keyOf(node), []);
      spare.get(keyOf(node)).push(node);
    }
    const pairs = [...fresh.childNodes].map((node) => [spare.get(keyOf(node))?.shift(), node]);
    for (const node of [...spare.values()].flat()) {
      if (!isInUse(node, page)) node.remove();
      else if (node instanceof Element || node.data.trim()) {
        staying.add(node);
        node.classList?.add("outdated");
        held = true;
      } else node.remove();
    }
    let next = parent.firstChild;
    for (const [old, node] of pairs) {
      while (staying.has(next)) next = next.nextSibling;
      // To move a node would end its selection and its focus, so the others go around it.
      const later = old && next?.compareDocumentPosition(old) & Node.DOCUMENT_POSITION_FOLLOWING;
      const fixed = later && (isSelected(old) || old.contains(document.activeElement));
      const near = next instanceof Text && old === next.nextElementSibling;
      if (old === next || near || fixed) next = old.nextSibling;
      else parent.insertBefore(old ?? node, next);
      if (old) patch(old, node, page);
    }
  }

  function show(page) {
    const ids = new Set([...page.querySelectorAll("[id]")].map((node) => node.id));
    const before = [...main().querySelectorAll("details[id]")];
    for (const old of before) {
      if (ids.has(old.id)) page.getElementById(old.id).open ||= old.open;
    }
    const mine = before.filter((one) => opened.has(one)).map((one) => one.id);
    held = false;
    patch(main(), page.getElementById("main"), ids);
    for (const id of mine) opened.add(document.getElementById(id) ?? {});
    document.title = page.title;
    updated = new Date();
    const why = "It is left as it was until you let go of it.";
    if (held) tell("partial", "Partly paused", `What you have selected or opened has changed. ${why}`);
    else if (source()) tell("succeeded", "Live");
    else tell("", `As of ${clock()}`);
  }

  async function ask(url) {
    const options = { redirect: "manual", signal: AbortSignal.timeout(GIVE_UP) };
    const response = await fetch(url, options);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (response.ok && page.getElementById("currency")) return show(page);
    // A site sends whoever is signed out to its login page.
    if (response.type === "opaqueredirect") return warn("Reload it, and sign in again if you are asked.");
    const said = page.querySelector("h1 + p")?.textContent;
    warn(said ?? `The dashboard answers with the status ${response.status}.`);
  }

  async function follow() {
    clearTimeout(timer);
    const url = source(), began = performance.now();
    if (!url || asking) return;
    if (document.hidden) return tell("", `As of ${clock()}`);
    asking = true;
    const overdue = setTimeout(warn, OVERDUE, "The dashboard is slow to answer.");
    await ask(url).catch(() => warn("The dashboard does not answer. Still trying."));
    clearTimeout(overdue);
    asking = false;
    // A page that is dear to make is asked for less often.
    wait(Math.min(5 * (performance.now() - began), 3 * SLOW));
  }

  function wait(least = 0) {
    timer = setTimeout(follow, Math.max(least, main().querySelector("[data-live]") ? QUICK : SLOW));
  }

  addEventListener("click", ({ target }) => {
    const details = target.closest?.("summary")?.parentElement;
    if (details) details.open ? opened.delete(details) : opened.add(details);
  });
  addEventListener("offline", () => source() && warn("Your browser is offline."));
  addEventListener("online", follow);
  addEventListener("visibilitychange", follow);
  addEventListener("pageshow", (event) => event.persisted && follow());
  addEventListener("DOMContentLoaded", () => {
    if (source()) tell("succeeded", "Live");
    wait();
  });
})();
