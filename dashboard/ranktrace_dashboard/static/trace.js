// Following one document: in every chart of the page, in the panel beside it, and in the URL.

import { FlowChart } from "./flow_chart.js";

const panel = document.querySelector("#candidate");
const charts = [...document.querySelectorAll(".flow")].map((element) => new FlowChart(element, follow));
let latest;

function mark(id) {
  for (const link of document.querySelectorAll("[data-doc]")) link.ariaCurrent = link.dataset.doc === id ? "true" : null;
}

async function follow(id) {
  for (const chart of charts) chart.select(id);
  if (!panel) return;
  const parameters = new URLSearchParams(location.search);
  parameters.set("doc", id);
  const query = `?${parameters}`;
  const { origin, pathname } = location;
  const request = (latest = fetch(`${origin}${pathname}/candidate${query}`).catch(() => null));
  const response = await request;
  // Loading the page again shows why: the trace is gone, or the collector is.
  if (!response?.ok) return location.assign(query);
  const html = await response.text();
  if (request !== latest) return;
  panel.innerHTML = html;
  panel.classList.add("asked");
  panel.scrollTop = 0;
  history.replaceState(null, "", query);
  // A hashed id comes back in the form that the trace has.
  const { followed, account } = panel.querySelector("[data-followed]").dataset;
  if (followed !== id) charts[0].select(followed);
  mark(followed);
  document.querySelector("[data-follows]")?.replaceChildren(account);
}

if (panel) {
  mark(charts[0].selected);
  panel.classList.toggle("asked", new URLSearchParams(location.search).has("doc"));
  addEventListener("click", (event) => {
    const link = event.target.closest("[data-doc]");
    if (!link || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    follow(link.dataset.doc);
    charts[0].element.scrollIntoView({ block: "nearest" });
  });
  addEventListener("judged", ({ detail: page }) => {
    charts[0].load(page.querySelector(".flow"));
    mark(charts[0].selected);
  });
  const form = document.querySelector("#find");
  const input = form.elements.doc;
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    follow(input.value.trim());
  });
  input.addEventListener("input", () => {
    const matches = [...charts[0].ids()].filter((id) => id.includes(input.value.trim()));
    input.list.replaceChildren(...matches.slice(0, 20).map((id) => new Option(id)));
  });
}
