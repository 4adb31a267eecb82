// Shows a form that asks as a dialog, and sends it from there. Without this file it is a page.
"use strict";

(() => {
  const FOCUSABLE = "a[href], button, input:not([type=hidden]), summary";
  let opening = false;

  async function load(url, options) {
    const response = await fetch(url, options);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    return { response, page, form: page.querySelector("form.ask") };
  }

  async function ask(link) {
    if (opening) return;
    opening = true;
    const { form } = await load(link.href).catch(() => ({}));
    opening = false;
    // The page says what stands in the way.
    if (!form) return location.assign(link.href);
    const dialog = document.createElement("dialog");
    dialog.setAttribute("aria-labelledby", "question");
    dialog.append(form);
    dialog.addEventListener("keydown", holdTheKeyboard);
    dialog.addEventListener("close", () => {
      dialog.remove();
      // An update of the page may have replaced the link.
      [...document.querySelectorAll("[data-ask]")].find((one) => one.href === link.href)?.focus();
    });
    document.body.append(dialog);
    dialog.showModal();
  }

  function holdTheKeyboard(event) {
    if (event.key === "/") event.stopPropagation();
    if (event.key !== "Tab") return;
    const all = [...event.currentTarget.querySelectorAll(FOCUSABLE)];
    const shown = all.filter((one) => one.checkVisibility());
    const [edge, other] = event.shiftKey ? [shown[0], shown.at(-1)] : [shown.at(-1), shown[0]];
    if (document.activeElement === edge) {
      event.preventDefault();
      other.focus();
    }
  }

  function complain(form, text) {
    const problem = form.querySelector(".problem");
    Object.assign(problem, { textContent: text, hidden: false });
    form.removeAttribute("aria-busy");
    problem.focus();
  }

  async function send(form) {
    const body = new URLSearchParams(new FormData(form));
    const answer = await load(form.action, { method: "POST", body }).catch(() => null);
    if (!answer) {
      return complain(form, "The dashboard did not answer. Try again: this form acts only once.");
    }
    if (answer.response.redirected) return location.assign(answer.response.url);
    const why = answer.page.querySelector(".problem, .empty p, h1 + p");
    // A conflict changes the question. After any other refusal, the form stays.
    if (answer.form && answer.response.status === 409) {
      form.replaceWith(answer.form);
      form = answer.form;
    }
    complain(form, why?.textContent ?? `The dashboard answered ${answer.response.status}.`);
  }

  addEventListener("click", (event) => {
    // The second half of a double click must not answer a question that the first brought up.
    if (event.detail > 1 && event.target.closest?.("form.ask button")) return event.preventDefault();
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    const link = event.target.closest?.("a[data-ask], dialog a[data-back]");
    if (!link) return;
    event.preventDefault();
    if (link.closest("dialog")) link.closest("dialog").close();
    else ask(link);
  });

  addEventListener("submit", (event) => {
    const form = event.target;
    if (!form.matches("form.ask")) return;
    event.preventDefault();
    if (form.hasAttribute("aria-busy")) return;
    form.setAttribute("aria-busy", "true");
    send(form);
  });

  // Back must not bring up a question that has been answered.
  addEventListener("pageshow", () => {
    document.querySelector("dialog")?.close();
    document.querySelector("form.ask")?.removeAttribute("aria-busy");
  });
})();
