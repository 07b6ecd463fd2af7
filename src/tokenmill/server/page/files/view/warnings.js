// Says at once when the browser does not store, or the server does not answer.

import * as chats from "../data/chats.js";
import * as drafts from "../data/drafts.js";
import * as saving from "../data/saving.js";
import { on } from "../events.js";
import { explain } from "../server/failures.js";
import * as models from "../server/models.js";
import { exportToFile } from "./backup.js";
import * as current from "./current.js";
import * as notices from "./notices.js";
import { openSettings } from "./settings.js";

const STORAGE = {
  full: "The browser's storage is full, so your latest changes are only in this tab. Export them, or delete chats to make room.",
  refused:
    "The browser does not let this page store anything, so what you write is only in this tab. Export it before you leave.",
};

function aboutStorage() {
  const problem = saving.problem();
  if (!problem) return notices.hide("storage");
  const actions = { Export: () => exportToFile(chats.list()), "Try again": saving.retry };
  notices.show("storage", STORAGE[problem], actions);
}

function aboutOldChats() {
  const error = saving.errorOf(saving.MIGRATION);
  if (!error || saving.problem() === "refused") return notices.hide("migration");
  const reason =
    error.name === "QuotaExceededError"
      ? "The browser needs more room to convert them: delete chats, or free some disk space."
      : `They could not be converted: ${error.message}`;
  const text = `Some chats from this page's earlier version are still stored, but not shown. ${reason}`;
  notices.show("migration", text, { "Try again": saving.retry });
}

function aboutModels() {
  const again = { "Check again": models.refresh };
  const chat = current.conversation?.chat;
  const model = models.modelFor(chat);
  if (models.error) {
    const { text, remedy } = explain(models.error);
    const enter = { "Enter the key": () => openSettings("key") };
    notices.show("models", text, remedy === "key" ? enter : again);
  } else if (models.offered && !model) {
    const text = "No model of this server can chat. The command tokenmill pull downloads one.";
    notices.show("models", text, again);
  } else if (model && chat?.model && chat.model !== model) {
    const text = `This chat's model, ${chat.model}, is not on the server. ${model} will answer.`;
    notices.show("models", text, again);
  } else notices.hide("models");
}

on("storage", aboutStorage);
on("storage", aboutOldChats);
on("models", aboutModels);
on("opened", aboutModels);
on("chat", aboutModels);

addEventListener("beforeunload", (event) => {
  const hasText = chats.list().length || drafts.get(drafts.NEW_CHAT).text;
  if (saving.problem() && hasText) event.preventDefault();
});
