// The trade-off page's sliders. The server decides: each change fetches the page again and swaps its live parts.

const form = document.querySelector("#limits");
const problem = form.querySelector("[role=alert]");
let wanted = null;
let fetching = false;

function complain(message) {
  problem.textContent = message;
  problem.hidden = !message;
}

async function show(address) {
  // A relative address would take on a token that the page's has, and `fetch` refuses those.
  const response = await fetch(location.origin + address);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  document.querySelector("#typos")?.remove();
  for (const box of form.querySelectorAll("[type=number]")) {
    box.ariaInvalid = page.getElementById(box.id)?.ariaInvalid ?? null;
  }
  if (!response.ok) return complain(page.querySelector("#typos span, main h1")?.textContent ?? response.statusText);
  for (const part of document.querySelectorAll("[data-live]")) {
    part.replaceChildren(...page.getElementById(part.id).childNodes);
  }
  complain("");
  if (address === wanted) history.replaceState(null, "", address);
}

// One request at a time, and always ending on the latest.
async function update() {
  if (!form.checkValidity()) return complain("Give a number that is not negative.");
  wanted = `${location.pathname}?${new URLSearchParams([...new FormData(form)].filter(([, value]) => value))}`;
  if (fetching) return;
  fetching = true;
  try {
    for (let shown; shown !== wanted; ) await show((shown = wanted));
  } catch {
    complain("The server did not answer, so the results shown are for the earlier limits.");
  }
  fetching = false;
}

for (const slider of form.querySelectorAll("[type=range]")) {
  const stops = JSON.parse(slider.dataset.stops);
  const box = form.elements[slider.dataset.for];
  const announce = () => slider.setAttribute("aria-valuetext", box.value || box.placeholder);
  announce();
  slider.addEventListener("input", () => {
    box.value = stops[slider.valueAsNumber] || "";
    announce();
    update();
  });
  box.addEventListener("change", () => {
    const typed = box.value ? box.valueAsNumber : stops.includes(null) ? Infinity : 0;
    const place = stops.findIndex((stop) => (stop ?? Infinity) >= typed);
    slider.value = place < 0 ? slider.max : place;
    announce();
    update();
  });
}
form.elements.metric.addEventListener("change", update);
form.addEventListener("submit", (event) => {
  event.preventDefault();
  update();
});
