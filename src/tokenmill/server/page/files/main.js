// The page's state: which conversation is open, and which ones are being answered.

import { answer } from "./answer.js";
import { listModels } from "./api.js";
import * as composer from "./composer.js";
import { button, element } from "./elements.js";
import { assistantView, userView } from "./messages.js";
import * as settings from "./settings.js";
import * as store from "./store.js";

const $ = (id) => document.getElementById(id);
const MODEL_KEY = "tokenmill.model.1";
const conversations = new Map();
const running = new Map(); // for a conversation's id, what stops its answer
let current;

const report = (what) => (error) => ($("notice").textContent = `${what}: ${error.message}`);

function keep(conversation) {
  conversation.changed = Date.now();
  conversations.set(conversation.id, conversation);
  store.save(conversation).catch(report("This conversation could not be saved"));
  drawList();
}

function discard(conversation) {
  if (!confirm("Delete this conversation?")) return;
  running.get(conversation.id)?.abort();
  conversations.delete(conversation.id);
  store.remove(conversation).catch(report("The conversation could not be deleted"));
  if (conversation === current) show(store.create());
  drawList();
}

/** Drop the messages from `index` on, add some, and have the model answer. */
async function ask(index, ...added) {
  const conversation = current;
  running.get(conversation.id)?.abort();
  const history = [...conversation.messages.slice(0, index), ...added];
  const message = { role: "assistant", text: "", reasoning: "" };
  const stopper = new AbortController();
  running.set(conversation.id, stopper);
  conversation.messages = [...history, message];
  keep(conversation);
  show(conversation);

  const isLatest = () => running.get(conversation.id) === stopper;
  let frame;
  await answer(message, history, $("model").value, stopper.signal, (read) => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(() => isLatest() && conversation === current && drawAnswer(read));
  });
  if (!isLatest()) return;
  running.delete(conversation.id);
  if (conversations.has(conversation.id)) keep(conversation);
  if (conversation === current) drawAnswer();
}

function drawAnswer(read) {
  const [scroller, busy] = [$("scroller"), running.has(current.id)];
  const following = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  $("messages").lastChild?.update({ busy, read });
  composer.showBusy(busy);
  if (following) scroller.scrollTop = scroller.scrollHeight;
}

function drawList() {
  const items = [...conversations.values()]
    .sort((a, b) => b.changed - a.changed)
    .map((conversation) => {
      const title = conversation.messages[0].text.slice(0, 80) || "Image";
      const open = button(title, () => show(conversation), { ariaCurrent: conversation === current });
      const remove = button("×", () => discard(conversation), { ariaLabel: `Delete: ${title}` });
      return element("li", {}, open, remove);
    });
  $("conversations").replaceChildren(...items);
}

function show(conversation) {
  current = conversation;
  history.replaceState(null, "", `#${conversation.id}`);
  const views = conversation.messages.map((message, index) =>
    message.role === "user"
      ? userView(message, (text) => ask(index, { ...message, text }))
      : assistantView(message, () => ask(index)),
  );
  $("messages").replaceChildren(...views);
  $("welcome").hidden = views.length > 0;
  $("scroller").scrollTop = $("scroller").scrollHeight;
  drawAnswer();
  drawList();
  showSidebar(false);
  composer.focus();
}

function showSidebar(open) {
  $("menu").ariaExpanded = open;
  $("sidebar").classList.toggle("open", open);
}

async function drawModels() {
  const chosen = localStorage.getItem(MODEL_KEY);
  const names = await listModels(settings.get("key"));
  $("model").replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  $("notice").textContent = "";
}

function refreshModels() {
  drawModels().catch((error) => {
    report("The models could not be listed")(error);
    if (error.status === 401 && !settings.get("key")) settings.open("key");
  });
}

function stop() {
  running.get(current.id)?.abort();
  composer.focus();
}

composer.listen(
  (message) => !running.has(current.id) && ask(current.messages.length, message),
  () => [...document.querySelectorAll(".edit")].at(-1)?.click(),
);
$("new").onclick = () => show(store.create());
$("stop").onclick = stop;
$("menu").onclick = () => showSidebar(!$("sidebar").classList.contains("open"));
$("scroller").onclick = () => showSidebar(false);
$("model").onchange = () => localStorage.setItem(MODEL_KEY, $("model").value);
$("open-settings").onclick = () => settings.open();
$("settings").onclose = () => settings.get("key") && refreshModels();
document.onkeydown = (event) => {
  if (event.key === "Escape" && !$("settings").open) stop();
  if (event.code === "KeyO" && event.shiftKey && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    show(store.create());
  }
};
// What has been said so far outlasts a tab that is closed in mid-answer.
document.onvisibilitychange = () => running.forEach((_, id) => conversations.has(id) && keep(conversations.get(id)));

const wanted = location.hash.slice(1);
show(store.create());
refreshModels();
const kept = await store.loadAll().catch(report("Conversations cannot be kept in this browser"));
for (const conversation of Array.isArray(kept) ? kept : []) conversations.set(conversation.id, conversation);
show(conversations.get(wanted) ?? current);
