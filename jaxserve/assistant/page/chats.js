// This browser's list of chats. The messages are on the server, which lists no conversations.

const NAME = "jaxserve.chats.1";

// Each has its conversation's `id`, a `title`, its `store` and `files`, and the response that is `running`.
export function list() {
  try {
    return JSON.parse(localStorage.getItem(NAME)) ?? [];
  } catch {
    return [];
  }
}

export const find = (id) => list().find((each) => each.id === id);

// Reads the list anew, since another tab may have changed it.
export function change(id, values) {
  const chat = { id, title: "New chat", files: [], ...find(id), ...values };
  localStorage.setItem(NAME, JSON.stringify([chat, ...list().filter((each) => each.id !== id)]));
  return chat;
}

export function forget(id) {
  localStorage.setItem(NAME, JSON.stringify(list().filter((each) => each.id !== id)));
}

export const randomId = () => [...crypto.getRandomValues(new Uint32Array(4))].map((each) => each.toString(16)).join("");

// Names this browser to the server, so that a safety policy throttles it alone.
export function user() {
  if (!localStorage.getItem("jaxserve.user")) localStorage.setItem("jaxserve.user", randomId());
  return localStorage.getItem("jaxserve.user");
}
