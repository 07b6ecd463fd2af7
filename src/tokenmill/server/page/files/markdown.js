// The one place where a model's text becomes elements. Its HTML stays text, and its images links.

import { copyButton, element } from "./elements.js";

const parser = markdownit({
  html: false,
  highlight: (code, language) => (hljs.getLanguage(language) ? hljs.highlight(code, { language }).value : ""),
}).disable("image");

/** Top-level blocks, each as its tokens. */
function blocksOf(tokens) {
  const blocks = [];
  let depth = 0;
  for (const token of tokens) {
    if (depth === 0) blocks.push([]);
    blocks.at(-1).push(token);
    depth += token.nesting;
  }
  return blocks;
}

function build(tokens) {
  // The page's policy forbids style attributes, with which tables would align their cells.
  for (const token of tokens.filter((each) => each.attrGet("style"))) {
    token.attrs = [["class", token.attrGet("style").replace("text-align:", "")]];
  }
  const block = element("div", { innerHTML: parser.renderer.render(tokens, parser.options, {}) });
  for (const link of block.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  for (const code of block.querySelectorAll("pre > code")) {
    const pre = code.parentElement;
    const label = element("span", {}, code.className.replace("language-", ""));
    const figure = element("figure", {}, element("figcaption", {}, label, copyButton(() => code.textContent)));
    pre.replaceWith(figure);
    figure.append(pre);
  }
  return block;
}

/** Rebuilds only the blocks that changed, so a selection survives while the answer grows. */
export function renderMarkdown(target, text) {
  const blocks = blocksOf(parser.parse(text, {}));
  blocks.forEach((tokens, index) => {
    const source = JSON.stringify(tokens);
    const old = target.children[index];
    if (old?.source === source) return;
    const block = Object.assign(build(tokens), { source });
    if (old) old.replaceWith(block);
    else target.append(block);
  });
  while (target.children.length > blocks.length) target.lastChild.remove();
}
