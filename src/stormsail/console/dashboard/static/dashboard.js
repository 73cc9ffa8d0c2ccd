// Keeps the page live and posts forms in place. Without it, every page and action still works.
"use strict";

const REFRESH_MS = 2000;
const AIMING_MS = 4000;
const PATIENCE_MS = 15000;
const toast = document.getElementById("toast");
const stale = document.getElementById("stale");
const drawn = new Map([...document.querySelectorAll("[data-live]")].map((part) => [part.id, part.innerHTML]));
let freshAt = new Date();
let newestLook = 0;
let pressing = false;
let pointedAt = 0;
let toastTimer;

async function load(url, options) {
  const response = await fetch(url, { ...options, signal: AbortSignal.timeout(PATIENCE_MS) });
  const text = await response.text();
  const page = new DOMParser().parseFromString(text, "text/html");
  const notice = page.getElementById("notice")?.textContent ?? page.body.textContent.slice(0, 200);
  return { ok: response.ok && page.getElementById("toast") !== null, page, notice };
}

// Nothing moves under an operator who is typing, selecting or about to press a button.
function inUse(part) {
  const selection = getSelection();
  return (
    pressing ||
    part.querySelector("details[open]") ||
    (Date.now() - pointedAt < AIMING_MS && part.querySelector("form:hover, td a:hover")) ||
    (!selection.isCollapsed && selection.containsNode(part, true))
  );
}

function redraw(part, html) {
  const focused = part.contains(document.activeElement) && document.activeElement;
  part.innerHTML = html;
  drawn.set(part.id, html);
  if (focused) {
    const identity = (control) => control.href ?? control.closest("form")?.innerHTML + control.outerHTML;
    const controls = [...part.querySelectorAll("a, button, summary")];
    controls.find((control) => identity(control) === identity(focused))?.focus({ preventScroll: true });
  }
}

async function refresh(force) {
  const look = ++newestLook;
  let answer;
  try {
    answer = await load(location.href);
  } catch {
    answer = { ok: false, notice: "The dashboard's server does not answer." };
  }
  if (look !== newestLook) return;
  stale.hidden = answer.ok;
  document.body.classList.toggle("is-stale", !answer.ok);
  if (!answer.ok) {
    stale.textContent = `Not live: this is as it was at ${freshAt.toLocaleTimeString()}. ${answer.notice}`;
    return;
  }
  if (document.body.dataset.page !== answer.page.body.dataset.page) return location.reload();
  freshAt = new Date();
  document.title = answer.page.title;
  for (const part of document.querySelectorAll("[data-live]")) {
    const html = answer.page.getElementById(part.id)?.innerHTML;
    if (html !== undefined && (force || (html !== drawn.get(part.id) && !inUse(part)))) redraw(part, html);
  }
}

async function keepRefreshing() {
  if (!document.hidden) await refresh(false);
  setTimeout(keepRefreshing, REFRESH_MS);
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  event.preventDefault();
  if (form.dataset.confirm && !confirm(form.dataset.confirm)) return;
  const body = new URLSearchParams(new FormData(form, event.submitter));
  form.inert = true;
  let answer;
  try {
    answer = await load(form.action, { method: "POST", body });
  } catch {
    answer = { ok: false, notice: "No answer came, so the action may or may not have been taken." };
  }
  if (answer.ok) await refresh(true);
  pointedAt = 0;
  form.inert = false;
  toast.textContent = answer.notice;
  toast.className = answer.ok ? "toast" : "toast failed";
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.textContent = ""), answer.ok ? 6000 : 20000);
});

document.addEventListener("pointermove", () => (pointedAt = Date.now()));
document.addEventListener("pointerdown", (event) => (pressing = event.button === 0));
for (const end of ["pointerup", "pointercancel", "contextmenu"]) {
  document.addEventListener(end, () => (pressing = false));
}

if (drawn.size) {
  document.body.classList.add("is-live");
  document.addEventListener("visibilitychange", () => document.hidden || refresh(false));
  setTimeout(keepRefreshing, REFRESH_MS);
}
