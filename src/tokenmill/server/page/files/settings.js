// The settings dialog. Its form holds the values, and localStorage a copy.

const KEY = "tokenmill.settings.1";
const dialog = document.getElementById("settings");
const form = dialog.querySelector("form");

function keep() {
  localStorage.setItem(KEY, JSON.stringify(Object.fromEntries(new FormData(form))));
  document.documentElement.dataset.theme = get("theme");
}

export const get = (name) => form.elements[name].value;

/** The fields are named as the request's are. */
export function sampling() {
  const given = [...form.querySelectorAll("[type=number]")].filter((input) => input.value);
  return Object.fromEntries(given.map((input) => [input.name, input.valueAsNumber]));
}

export function open(field = "system") {
  dialog.showModal();
  form.elements[field].focus();
}

for (const [name, value] of Object.entries(JSON.parse(localStorage.getItem(KEY)) ?? {})) {
  if (form.elements[name]) form.elements[name].value = value;
}
document.documentElement.dataset.theme = get("theme");
form.addEventListener("input", keep);
