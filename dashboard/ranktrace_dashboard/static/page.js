// What every page shares. The larger modules load only where they are needed.

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input, select")) return;
  event.preventDefault();
  (document.querySelector("[data-shortcut]") ?? document.querySelector(".bar input")).focus();
});

// After Back, a browser would put back the choices that led away from the page, and not those that the page shows.
// The sweep's form is applied in place, so its choices are the page's.
for (const form of document.forms) form.setAttribute("autocomplete", "off");
addEventListener("pageshow", ({ persisted }) => {
  if (persisted) for (const form of document.querySelectorAll("form:not(#limits)")) form.reset();
});

// A choice applies at once. But keys pass through a menu's other choices on the way, so they wait for Enter.
for (const form of document.querySelectorAll("form[data-instant]")) {
  let stepping = false;
  form.addEventListener("keydown", (event) => {
    if (!event.target.matches("select")) return;
    stepping = event.key !== "Enter";
    if (stepping || [...event.target.selectedOptions].every((option) => option.defaultSelected)) return;
    event.preventDefault();
    form.requestSubmit();
  });
  for (const name of ["keyup", "pointerdown", "focusout"]) form.addEventListener(name, () => (stepping = false));
  form.addEventListener("change", ({ target }) => {
    if (!stepping && target.matches("select, [type=checkbox]")) form.requestSubmit();
  });
}

// One menu chooses the store, the service and the pipeline. Another pipeline has other versions.
const pipelines = document.querySelector("[data-pipeline]");
pipelines?.form.addEventListener("formdata", ({ formData }) => {
  if (pipelines.selectedOptions[0].defaultSelected) return;
  for (const [name, value] of new URLSearchParams(pipelines.value)) formData.set(name, value);
  formData.delete("version");
});

// The form shows operators that are on; its URL names those that are off, as the command does.
document.querySelector("#change")?.addEventListener("formdata", ({ target: form, formData }) => {
  for (const input of form.querySelectorAll("[data-operator]:not(:checked)")) {
    formData.append("without", input.dataset.operator);
  }
  for (const input of form.querySelectorAll("[data-parameter]")) {
    const off = input.closest("fieldset").querySelector("[data-operator]:not(:checked)");
    if (input.value.trim() && !off) formData.append("set", `${input.dataset.parameter}=${input.value.trim()}`);
  }
  if (!formData.get("metric")) formData.delete("metric");
});

if (document.querySelector(".flow")) import("./trace.js");
if (document.querySelector("#limits")) import("./sweep.js");
if (document.querySelector("#refusal")) import("./judge.js");
