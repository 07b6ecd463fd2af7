// Conversations, kept in IndexedDB, since a few images would fill localStorage.
//
// Version 1: {id, changed, messages: [{role, text, images, reasoning, status, error}]}

const VERSION = 1;
const STORE = "conversations";

function settled(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

const opening = indexedDB.open("tokenmill", VERSION);
opening.onupgradeneeded = () => opening.result.createObjectStore(STORE, { keyPath: "id" });
const database = settled(opening);

async function change(act) {
  const transaction = (await database).transaction(STORE, "readwrite");
  act(transaction.objectStore(STORE));
  await new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
}

export const create = () => ({ id: crypto.getRandomValues(new Uint32Array(2)).join("-"), messages: [] });
export const loadAll = async () => settled((await database).transaction(STORE).objectStore(STORE).getAll());
export const save = (conversation) => change((store) => store.put(conversation));
export const remove = (conversation) => change((store) => store.delete(conversation.id));
