// The server writes every page. This fetches them, sends their forms and keeps them up to date.

const KEY = "X-Libos-Key";
const REFRESH_MS = 2000;
const trusted = window.trustedTypes?.createPolicy("page", { createHTML: (text) => text });
const written = new WeakMap(); // each live part, as the server wrote it
let turn = 0; // what was asked for on an earlier turn is dropped

const here = () => (location.hash.startsWith("#/") ? location.hash.slice(1) : "/");

async function ask(path, fields, more) {
  const headers = { [KEY]: localStorage.getItem(KEY) ?? "", ...more };
  const sent = fields && { method: "POST", body: JSON.stringify(fields) };
  const reply = await fetch(`/console${path}`, { headers, ...sent }).catch(() => null);
  document.documentElement.classList.toggle("offline", !reply);
  if (!reply) return {};
  const ours = reply.headers.get("Content-Type")?.startsWith("text/html");
  const text = ours ? await reply.text() : '<main><p class="problem">There is no such page. <a href="#/">Start again</a>';
  const page = document.createElement("body");
  page.innerHTML = trusted?.createHTML(text) ?? text;
  for (const part of page.querySelectorAll("[id]")) written.set(part, part.innerHTML);
  for (const time of page.querySelectorAll("time")) {
    time.textContent = new Date(time.dateTime).toLocaleString("sv"); // which is ISO's order
  }
  return { reply, page };
}

function show(page) {
  const elsewhere = page.querySelector("[data-go] a");
  if (elsewhere) return location.replace(elsewhere.hash);
  document.body = page;
  const title = page.querySelector("h1");
  document.title = title ? `${title.textContent} · libos` : "libos";
  title?.setAttribute("tabindex", "-1");
  (page.querySelector("[data-focus]") ?? title)?.focus();
}

async function open() {
  const mine = ++turn;
  const code = here().match(/^\/login\?code=(.+)/)?.[1];
  if (code) {
    history.replaceState(null, "", "#/");
    return send("/login", { code });
  }
  const { page } = await ask(here());
  if (page && mine === turn) show(page);
}

async function send(path, fields, form) {
  const mine = ++turn;
  form?.setAttribute("aria-busy", "true");
  const { reply, page } = await ask(path, fields);
  form?.removeAttribute("aria-busy");
  if (reply?.headers.has(KEY)) {
    localStorage.setItem(KEY, reply.headers.get(KEY));
    return open();
  }
  if (path === "/logout") localStorage.removeItem(KEY);
  if (!page || mine !== turn) return;
  if (reply.ok || reply.status === 401 || !form) return show(page);
  form.querySelector(".problem")?.remove(); // what was typed stays
  form.append(page.querySelector(".problem"));
  form.lastChild.scrollIntoView({ block: "nearest" });
}

async function refresh() {
  const mine = turn;
  if (document.hidden || !document.querySelector("[data-live]")) return;
  const { reply, page } = await ask(here(), undefined, { "X-Libos-Refresh": "1" });
  if (!page || mine !== turn) return;
  if (reply.status === 401) return show(page);
  for (const old of document.querySelectorAll("[data-live]")) {
    const part = page.querySelector(`#${old.id}`);
    if (!part || written.get(old) === written.get(part)) continue;
    if (!getSelection().isCollapsed && getSelection().containsNode(old, true)) continue;
    const focused = old.contains(document.activeElement) && document.activeElement.hash;
    old.replaceWith(part);
    [...part.querySelectorAll("a")].find((it) => it.hash === focused)?.focus({ preventScroll: true });
  }
}

addEventListener("submit", (event) => {
  event.preventDefault();
  const form = event.target;
  const path = form.getAttribute("action");
  const fields = [...new FormData(form, event.submitter)];
  if (form.getAttribute("method") !== "post") {
    location.hash = `${path}?${new URLSearchParams(fields.filter(([, value]) => value))}`;
  } else if (!form.hasAttribute("aria-busy")) {
    send(path, Object.fromEntries(fields), form);
  }
});
addEventListener("click", (event) => event.target.closest("a")?.hash === location.hash && open());
addEventListener("hashchange", open);

await open();
for (;;) {
  await new Promise((wake) => setTimeout(wake, REFRESH_MS));
  await refresh().catch(console.error);
}
