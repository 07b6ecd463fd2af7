// How one message looks.

import { button, copyButton, element, sends } from "./elements.js";
import { renderMarkdown } from "./markdown.js";

export function userView(message, onEdit) {
  const images = message.images.map((src) => element("img", { src, alt: "Attached image" }));
  const text = element("div", { className: "text" }, message.text);
  const actions = element("footer", {}, copyButton(() => message.text), button("Edit", edit, { className: "edit" }));
  const view = element("article", { className: "user", ariaLabel: "You" });
  view.append(element("div", { className: "images" }, ...images), text, actions);

  function edit() {
    const field = element("textarea", { value: message.text, ariaLabel: "Edit message" });
    const cancel = () => editor.replaceWith(text, actions);
    const submit = () => field.value.trim() && onEdit(field.value);
    const buttons = element("footer", {}, button("Cancel", cancel), button("Save and send", submit));
    const editor = element("div", { className: "editor" }, field, buttons);
    field.onkeydown = (event) => {
      if (event.key === "Escape") cancel();
      if (!sends(event)) return;
      event.preventDefault();
      submit();
    };
    actions.remove();
    text.replaceWith(editor);
    field.focus();
  }
  return view;
}

/** Call the view's `update` whenever the message has grown. */
export function assistantView(message, onRegenerate) {
  const thoughts = element("div", { className: "markdown" });
  const summary = element("summary");
  const reasoning = element("details", {}, summary, thoughts);
  const content = element("div", { className: "markdown text" });
  const progress = element("progress", { ariaLabel: "Reading the prompt" });
  const error = element("p", { className: "error", role: "alert" });
  const status = element("span", { className: "status" });
  const actions = [copyButton(() => message.text), button("Regenerate", onRegenerate)];
  const view = element("article", { className: "assistant", ariaLabel: "Assistant" });
  view.append(reasoning, content, progress, error, element("footer", {}, ...actions, status));

  view.update = ({ busy = false, read } = {}) => {
    view.ariaBusy = busy;
    reasoning.hidden = !message.reasoning;
    summary.textContent = busy && !message.text ? "Reasoning…" : "Reasoning";
    if (reasoning.open) renderMarkdown(thoughts, message.reasoning);
    renderMarkdown(content, message.text);
    progress.hidden = !busy || Boolean(message.text || message.reasoning);
    if (read) progress.value = read;
    error.textContent = message.error ?? "";
    status.textContent = message.status ?? "";
  };
  reasoning.ontoggle = () => renderMarkdown(thoughts, message.reasoning);
  view.update();
  return view;
}
