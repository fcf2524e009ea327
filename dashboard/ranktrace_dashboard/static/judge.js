// Judging candidates in place, by pointer or keyboard. Nothing moves, so the next click lands where it was aimed.

const dialog = document.querySelector("#refusal");
const token = dialog.querySelector("input");
const stage = document.querySelector("[data-trace]");
const panel = document.querySelector("#candidate");
const KEPT = "ranktrace-ingest-token";
const STEPS = new Map(Object.entries({ j: 1, ArrowDown: 1, k: -1, ArrowUp: -1 }));
const REWRITTEN = ["h1", ".chips", "#delivered > header", "#judged"];
const ABOVE = "h1, .stage, #delivered > header";
const pressed = [];
let working = false;
let anchor;

const documentOf = (element) => element.closest(".judge").dataset.document;

function address(path, parameters = {}) {
  const { db } = stage.dataset;
  return new URL(`${path}?${new URLSearchParams({ ...parameters, ...(db && { db }) })}`, location.origin);
}

// Gives nothing if it was stored, and otherwise why not.
async function send(button) {
  const [id, { grade }] = [documentOf(button), button.dataset];
  const undo = grade === undefined;
  try {
    const response = await fetch(address(`/api/v1/traces/${stage.dataset.trace}/judgments`, undo ? { document: id } : {}), {
      method: undo ? "DELETE" : "POST",
      headers: { "Content-Type": "application/json", [KEPT]: sessionStorage.getItem(KEPT) ?? "" },
      body: undo ? null : JSON.stringify({ document: id, grade: Number(grade) }),
    });
    return response.ok ? null : { status: response.status, message: (await response.json()).message };
  } catch {
    // A token that cannot be a header ends here too.
    sessionStorage.removeItem(KEPT);
    return { message: "The collector did not answer." };
  }
}

// Whether to try again. A collector with an ingest token wants that too, which is then kept for this tab.
async function ask({ status, message }) {
  const wantsToken = status === 403 && message.includes("ingest token");
  const plea = sessionStorage.getItem(KEPT) ? "That is not this collector's ingest token." : "Changing this store needs its ingest token.";
  dialog.querySelector("p").textContent = wantsToken ? plea : message;
  token.closest("label").hidden = !wantsToken;
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((closed) => (dialog.onclose = closed));
  const again = dialog.returnValue === "retry";
  if (again && wantsToken) sessionStorage.setItem(KEPT, token.value.trim());
  return again;
}

// The buttons are changed and never replaced, since one may have the focus or be half-way through a click.
function updateButtons(page) {
  const fresh = new Map([...page.querySelectorAll(".judge")].map((group) => [group.dataset.document, group]));
  for (const group of document.querySelectorAll(".judge")) {
    const twin = fresh.get(group.dataset.document);
    twin?.querySelectorAll("button").forEach((button, at) => {
      for (const { name, value } of button.attributes) group.querySelectorAll("button")[at].setAttribute(name, value);
    });
    if (twin) group.querySelector("small").replaceWith(twin.querySelector("small").cloneNode(true));
    group.ariaBusy = pressed.some((button) => documentOf(button) === group.dataset.document) ? "true" : null;
  }
}

function updatePanel(page) {
  const [kept, twin] = [panel, page].map((within) => within.querySelector("#candidate > .judge"));
  if (!kept || kept.dataset.document !== twin?.dataset.document) return;
  const parts = [...twin.parentElement.children];
  for (const part of [...panel.children]) if (part !== kept) part.remove();
  kept.before(...parts.slice(0, parts.indexOf(twin)));
  kept.after(...parts.slice(parts.indexOf(twin) + 1));
}

async function refresh() {
  const doc = panel.querySelector("[data-followed]")?.dataset.followed ?? "";
  const html = await fetch(address(location.pathname, { doc }))
    .then((response) => response.ok && response.text())
    .catch(() => null);
  // Loading the page again shows why: the trace is gone, or the collector is.
  if (!html) return location.reload();
  const page = new DOMParser().parseFromString(html, "text/html");
  const { top } = anchor.getBoundingClientRect();
  // Scrolling makes up for what grows above the buttons. It could not for what shrinks at the top of the page.
  for (const part of document.querySelectorAll(ABOVE)) {
    part.style.minHeight = `${part.getBoundingClientRect().height}px`;
  }
  updateButtons(page);
  updatePanel(page);
  document.querySelector("h1").toggleAttribute("data-follows", page.querySelector("h1").hasAttribute("data-follows"));
  for (const part of REWRITTEN) document.querySelector(part).replaceChildren(...page.querySelector(part).childNodes);
  dispatchEvent(new CustomEvent("judged", { detail: page }));
  if (anchor.isConnected) scrollBy(0, anchor.getBoundingClientRect().top - top);
}

// One at a time and in order. What a button means can depend on the last judgment of its document.
async function work() {
  const touched = new Set();
  working = true;
  while (pressed.length || touched.size) {
    const [button] = pressed;
    if (!button || touched.has(documentOf(button))) {
      await refresh();
      touched.clear();
      continue;
    }
    const refusal = button.dataset.idle === "true" ? null : await send(button);
    if (refusal && (await ask(refusal))) continue;
    for (const each of pressed.splice(0, refusal ? pressed.length : 1)) touched.add(documentOf(each));
  }
  working = false;
}

function press(button) {
  anchor = button.closest(".judge");
  anchor.ariaBusy = "true";
  button.focus({ preventScroll: true });
  pressed.push(button);
  if (!working) work();
}

addEventListener("click", ({ target }) => target.matches(".judge button") && press(target));

addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || target.closest("input, select, dialog")) return;
  const rows = [...document.querySelectorAll("#delivered tbody tr")];
  const row = target.closest("#delivered tbody tr");
  if (STEPS.has(key) && (row || key === "j")) {
    const next = row ? rows[rows.indexOf(row) + STEPS.get(key)] : rows[0];
    next?.querySelector(".judge button").focus({ preventScroll: true });
    next?.scrollIntoView({ block: "nearest" });
  } else {
    const button = (row ?? target.closest("#candidate"))?.querySelector(`[data-key="${CSS.escape(key)}"]`);
    if (!button) return;
    if (!event.repeat) press(button);
  }
  event.preventDefault();
});

addEventListener("beforeunload", (event) => pressed.length && event.preventDefault());
addEventListener("resize", () => {
  for (const part of document.querySelectorAll(ABOVE)) part.style.minHeight = "";
});
