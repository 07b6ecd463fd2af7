// Building elements. Strings become text nodes, so nothing here can make markup.

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const button = (label, onclick, properties = {}) =>
  element("button", { type: "button", onclick, ...properties }, label);

export function copyButton(text) {
  const made = button("Copy", async () => {
    await navigator.clipboard.writeText(text());
    made.textContent = "Copied";
    setTimeout(() => (made.textContent = "Copy"), 1500);
  });
  made.hidden = !navigator.clipboard; // Browsers give it only to localhost and HTTPS.
  return made;
}

/** Enter sends, but not on a touch screen, whose keyboard has no other way to break a line. */
export const sends = (event) =>
  event.key === "Enter" && !event.shiftKey && !event.isComposing && !matchMedia("(pointer: coarse)").matches;
