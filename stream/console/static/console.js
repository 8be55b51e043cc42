// Keeps pages current, and opens forms in a dialog. Every page and form also works without it.
"use strict";

const REFRESH_MS = 2000;
const PATIENCE_MS = 10000;
const dialog = document.querySelector("dialog");
const parse = (html) => new DOMParser().parseFromString(html, "text/html");
const keyOf = (node) => `${node.nodeName}#${node.id ?? ""}`;

// Makes `old` like `fresh` by changing only what differs, so that focus, selection and scrolling stay where they are.
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep") || old.isEqualNode(fresh)) return;
  if (old.nodeName === "DETAILS") fresh.open = old.open;
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  // Nodes are paired by name and id, and in order where those are alike. Those that are left over go first, because
  // a node that is moved loses the focus.
  const spare = Map.groupBy(old.childNodes, keyOf);
  const pairs = [...fresh.childNodes].map((node) => [spare.get(keyOf(node))?.shift(), node]);
  for (const node of [...spare.values()].flat()) node.remove();
  const focused = pairs.find(([kept]) => kept?.contains(document.activeElement))?.[0];
  let next = old.firstChild;
  for (const [kept, node] of pairs) {
    if (kept && (kept === next || kept === focused)) next = kept.nextSibling;
    else old.insertBefore(kept ?? node, next);
    if (kept) morph(kept, node);
  }
}

let refreshes = 0;
let refreshedAt = new Date();

async function refresh() {
  const own = ++refreshes;
  const offline = document.getElementById("offline");
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_MS) });
    const page = parse(await response.text());
    if (own !== refreshes) return;
    const ended = response.status === 401 || response.status === 404; // signed out, or the experiment was deleted
    if (ended && !dialog.open) return location.reload();
    if (!response.ok) throw new Error(response.statusText);
    for (const part of document.querySelectorAll("[data-live]")) morph(part, page.getElementById(part.id));
    refreshedAt = new Date();
    offline.hidden = true;
  } catch {
    if (own !== refreshes) return;
    offline.querySelector("time").textContent = `${refreshedAt.toISOString().slice(11, 19)} UTC`;
    offline.hidden = false;
  }
  document.body.classList.toggle("offline", !offline.hidden);
}

async function keepCurrent() {
  if (!document.hidden) await refresh();
  setTimeout(keepCurrent, REFRESH_MS);
}

function focusWithin(panel) {
  (panel.querySelector("[aria-invalid], [autofocus]") ?? panel.querySelector("h1")).focus();
}

async function openDialog(address) {
  const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => null);
  const panel = response?.ok && parse(await response.text()).querySelector(".panel");
  if (!panel) return location.assign(address);
  dialog.replaceChildren(panel);
  dialog.showModal();
  focusWithin(panel);
}

// The form is replaced only by its next step. Whatever else goes wrong, what was typed stays.
async function submit(form, button) {
  const body = new URLSearchParams(new FormData(form, button));
  let why = "The console did not answer, so this may or may not have happened. Look at the history, or try again.";
  form.ariaBusy = "true";
  try {
    const response = await fetch(form.getAttribute("action"), { method: "POST", body });
    if (response.redirected) return location.assign(response.url);
    const page = parse(await response.text());
    const panel = page.querySelector(".panel");
    if (panel) {
      form.replaceWith(panel);
      return focusWithin(panel);
    }
    why = page.getElementById("why")?.textContent ?? why;
  } catch {
    // `why` says it.
  }
  form.ariaBusy = null;
  Object.assign(form.querySelector(".problem"), { textContent: why, hidden: false }).focus();
}

document.addEventListener("click", (event) => {
  for (const menu of document.querySelectorAll(".menu[open]")) {
    if (!menu.querySelector("summary").contains(event.target)) closeMenu(menu);
  }
  if (event.target.matches("[data-copy]")) copy(event.target);
  const link = event.target.closest("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  if (link.hasAttribute("data-dialog")) {
    event.preventDefault();
    openDialog(link.href);
  } else if (link.hasAttribute("data-cancel") && dialog.open) {
    event.preventDefault();
    dialog.close();
  }
});

// Browsers offer the clipboard only to HTTPS and loopback. Elsewhere the text is left selected.
async function copy(button) {
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code);
  if (!navigator.clipboard) return;
  await navigator.clipboard.writeText(code.textContent);
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), REFRESH_MS);
}

// A plot's figures show at once, and on a touch too. Its own titles are taken out, or they would show as well.
const tooltip = document.getElementById("tooltip");
const tips = new WeakMap();

function showTip(event) {
  const part = event.target.closest?.(".tip, .pin");
  const title = part?.querySelector("title");
  if (title) tips.set(part, title.textContent);
  title?.remove();
  tooltip.hidden = !part;
  if (!part) return;
  tooltip.textContent = tips.get(part);
  const left = Math.min(event.clientX + 14, document.documentElement.clientWidth - tooltip.offsetWidth - 8);
  tooltip.style.inset = `${Math.max(8, event.clientY - tooltip.offsetHeight - 12)}px auto auto 0`;
  tooltip.style.translate = `${left}px`;
}

for (const type of ["pointermove", "pointerdown", "scroll"]) document.addEventListener(type, showTip);

function closeMenu(menu) {
  if (menu.contains(document.activeElement)) menu.querySelector("summary").focus();
  menu.open = false;
}

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") document.querySelectorAll(".menu[open]").forEach(closeMenu);
});

document.addEventListener("submit", (event) => {
  if (!event.target.matches(".panel")) return;
  event.preventDefault();
  if (!event.target.ariaBusy) submit(event.target, event.submitter);
});

document.getElementById("search")?.addEventListener("input", (event) => {
  const address = new URL(location.href);
  address.searchParams.set("q", event.target.value);
  address.searchParams.delete("page");
  history.replaceState(null, "", address);
  refresh();
});

if (document.querySelector("main[data-live]")) {
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  setTimeout(keepCurrent, REFRESH_MS);
}
