// The box in which a message and its images are put together.

import { button, element, sends } from "./elements.js";

const [form, text, files, attachments] = ["composer", "text", "files", "attachments"].map((id) =>
  document.getElementById(id),
);

function attach(list) {
  for (const file of [...list].filter((each) => each.type.startsWith("image/"))) {
    const image = element("img", { alt: `Remove ${file.name}` });
    const holder = button(image, () => holder.remove(), { title: "Remove" });
    const reader = new FileReader();
    reader.onload = () => {
      image.src = reader.result;
      attachments.append(holder);
    };
    reader.readAsDataURL(file);
  }
}

/** `onMessage` returns whether it took the message. */
export function listen(onMessage, onArrowUp) {
  form.onsubmit = (event) => {
    event.preventDefault();
    const images = [...attachments.querySelectorAll("img")].map((image) => image.src);
    if (!text.value.trim() && !images.length) return;
    if (!onMessage({ role: "user", text: text.value, images })) return;
    text.value = "";
    attachments.replaceChildren();
  };
  text.onkeydown = (event) => {
    if (sends(event)) form.requestSubmit();
    else if (event.key === "ArrowUp" && !text.value) onArrowUp();
    else return;
    event.preventDefault();
  };
}

export function showBusy(busy) {
  document.getElementById("send").hidden = busy;
  document.getElementById("stop").hidden = !busy;
}

export const focus = () => text.focus();

document.getElementById("attach").onclick = () => files.click();
files.onchange = () => {
  attach(files.files);
  files.value = "";
};
text.onpaste = (event) => attach(event.clipboardData.files);
document.ondragover = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
};
