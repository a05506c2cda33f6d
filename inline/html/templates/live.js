// Fetches the page again every second, and takes the parts that have changed.
const PATIENCE_MS = 3000;
const shown = new Map();

async function ask(url) {
  return (await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS) })).text();
}

async function refresh() {
  const fresh = new DOMParser().parseFromString(await ask("/"), "text/html");
  for (const part of document.querySelectorAll("[data-live]")) {
    const next = fresh.getElementById(part.id);
    // A part stays while some of it is selected, or nothing could be copied from it.
    const isSelected = !getSelection().isCollapsed && part.contains(getSelection().anchorNode);
    if (!isSelected && next.innerHTML !== shown.get(part.id)) {
      shown.set(part.id, next.innerHTML);
      part.replaceChildren(...next.childNodes);
    }
  }
  document.title = fresh.title;
}

async function follow() {
  try {
    if (!document.hidden) {
      await refresh();
      document.body.className = "";
    }
  } catch {
    document.body.className = "gone";
    document.title = "Inline does not answer";
  }
  setTimeout(follow, 1000);
}
setTimeout(follow, 1000);

document.forms[0].onsubmit = async (event) => {
  event.preventDefault();
  const query = new URLSearchParams(new FormData(event.target));
  document.querySelector("#why pre").textContent = await ask(`/why?${query}`).catch(() => "Inline does not answer.");
};
