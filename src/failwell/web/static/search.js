// Carries a long search on, part by part. Without this file, the reader follows its link.
"use strict";

(async () => {
  const own = (id) => document.getElementById(id);

  function add(part) {
    const rows = own("found").querySelector("tbody");
    if (!rows) return own("found").append(...part.getElementById("found").children);
    // A run that has changed meanwhile may be found twice.
    rows.append(...[...part.querySelectorAll("#found tbody tr")].filter((row) => !own(row.id)));
  }

  // Unless the reader came to a later part by its link, this page has all that went before.
  const isWhole = !own("earlier");
  for (let link; (link = own("onward")); ) {
    link.hidden = true;
    const text = await fetch(link.href).then((answer) => answer.text()).catch(() => "");
    const part = new DOMParser().parseFromString(text, "text/html");
    if (!part.getElementById("verdict")) {
      link.parentElement.className = "notice failed";
      link.parentElement.querySelector("b").textContent = "The search has stopped short.";
      link.hidden = false;
      return;
    }
    add(part);
    part.getElementById("earlier")?.replaceWith(...(isWhole ? [] : [own("earlier")]));
    for (const id of ["verdict", "pages"]) own(id).replaceChildren(...part.getElementById(id).childNodes);
  }
})();
