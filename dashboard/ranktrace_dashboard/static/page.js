// What every page shares. The larger modules load only where they are needed.

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input, select")) return;
  event.preventDefault();
  (document.querySelector("[data-shortcut]") ?? document.querySelector(".bar input")).focus();
});

// After Back, a browser would show the choices that led away from the page, and none of the judgments made since.
for (const form of document.forms) form.setAttribute("autocomplete", "off");
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

// A choice applies at once. But keys pass through a closed menu's other choices on the way, so they wait for Enter.
for (const form of document.querySelectorAll("form[data-instant]")) {
  let stepping = false;
  // Only while the key is handled: one that opens the menu is never seen to go up again.
  const step = ({ target }) => {
    stepping = target.matches("select");
    setTimeout(() => (stepping = false));
  };
  form.addEventListener("keypress", (event) => event.key !== "Enter" && step(event));
  form.addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return step(event);
    if (!event.target.matches("select") || event.target.selectedOptions[0].defaultSelected) return;
    event.preventDefault();
    form.requestSubmit();
  });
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
