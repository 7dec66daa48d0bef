// Keeps the page current, says when it cannot, and searches as one types. The proxy renders all of the markup.
"use strict";

const PAUSE = 5000;
const PATIENCE = 6000;
const TYPING_PAUSE = 200;
const main = document.querySelector("main");
const stale = document.getElementById("stale");
const form = document.querySelector("form");
let timer;
let latest;

// Makes `shown` like `fresh` in place, which keeps the focus, the selection, scroll positions and open tables.
function update(shown, fresh) {
  if (shown.nodeType === Node.TEXT_NODE) {
    if (shown.data !== fresh.data) shown.data = fresh.data;
    return;
  }
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === shown.getAttribute(name)) continue;
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
  const spare = [...shown.childNodes];
  const children = [...fresh.childNodes].map((child) => {
    const at = spare.findIndex((old) => old.nodeName === child.nodeName && old.id === child.id);
    if (at < 0) return child;
    const [old] = spare.splice(at, 1);
    update(old, child);
    return old;
  });
  spare.forEach((old) => old.remove());
  children.forEach((child, at) => {
    if (shown.childNodes[at] !== child) shown.insertBefore(child, shown.childNodes[at] ?? null);
  });
}

function schedule(pause) {
  clearTimeout(timer);
  timer = setTimeout(refresh, pause);
}

async function refresh() {
  // A page that nobody sees costs the database nothing.
  if (document.hidden) return;
  const request = (latest = {});
  let fresh;
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE) });
    if (response.ok) fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
  } catch {
    // The notice below covers every kind of failure.
  }
  if (request !== latest) return;
  if (fresh) update(main, fresh);
  const since = document.getElementById("updated").textContent;
  const notice = fresh ? "" : `This page cannot get new figures from the proxy, and keeps trying. It shows those of ${since}.`;
  if (stale.textContent !== notice) stale.textContent = notice;
  stale.hidden = Boolean(fresh);
  schedule(PAUSE);
}

function search(pause) {
  const text = form.elements.q.value;
  history.replaceState(null, "", text ? `?${new URLSearchParams({ q: text })}` : location.pathname);
  latest = undefined;
  schedule(pause);
}

form.addEventListener("input", () => search(TYPING_PAUSE));
form.addEventListener("submit", (event) => {
  event.preventDefault();
  search(0);
});
document.addEventListener("visibilitychange", () => schedule(0));
schedule(PAUSE);
