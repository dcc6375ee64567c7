// How a conversation's items look.

import { send } from "./api.js";
import { element, link, markdown } from "./markdown.js";

const textOf = (parts) => (parts ?? []).map((part) => part.text ?? "").join("\n");
const code = (text) => element("pre", {}, element("code", {}, text ?? ""));
const place = (source) => source.filename + (source.page ? `, page ${source.page}` : "");

export function show(item, voice) {
  switch (item.type) {
    case "message":
      return item.role === "assistant" ? answer(item, voice) : question(item);
    case "reasoning":
      return folded("Reasoning", element("p", {}, textOf(item.content)));
    case "file_search_call":
      return folded("Searched your files", (item.results ?? []).map((each) => found(place(each), each.text)));
    case "web_search_call":
      return folded(
        `Searched the web for “${item.action.query}”`,
        (item.results ?? []).map((each) => found(link(each.url, each.title), each.snippet)),
      );
    case "code_interpreter_call":
      return folded("Ran Python", code(item.code), (item.outputs ?? []).map((each) => code(each.logs)));
    default:
      return folded(`Called ${item.name ?? "a tool"}`, code(item.arguments), code(item.error?.content ?? item.output));
  }
}

const folded = (title, ...children) => element("details", {}, element("summary", {}, title), ...children);
const found = (title, text) => element("p", {}, element("strong", {}, title), `\n${text ?? ""}`);

function question(item) {
  const parts = item.content.map((part) => {
    if (part.type === "input_image") return picture(part);
    return element("p", {}, part.type === "input_file" ? `File: ${part.filename ?? part.file_id}` : part.text);
  });
  return element("article", { className: "user" }, parts);
}

function picture(part) {
  const image = element("img", { alt: "An attached image", onload: () => URL.revokeObjectURL(image.src) });
  if (part.file_id) {
    send(`v1/files/${encodeURIComponent(part.file_id)}/content`).then(
      async (reply) => (image.src = URL.createObjectURL(await reply.blob())),
      () => (image.alt = "An image that is no longer available"),
    );
  }
  return image;
}

function answer(item, voice) {
  const text = textOf(item.content);
  const node = element("article", { className: "assistant" }, element("div", { className: "text" }, markdown(text)));
  const cited = item.content.flatMap((part) => part.annotations ?? []);
  const sources = new Map(cited.map((each) => [each.url ?? place(each), each]));
  if (sources.size) {
    const listed = [...sources].map(([name, each]) => element("li", {}, each.url ? link(name, each.title || name) : name));
    node.append(element("ul", { className: "sources", ariaLabel: "Sources" }, listed));
  }
  if (voice && text && item.status !== "in_progress") node.append(speaker(text, voice));
  return node;
}

function speaker(text, voice) {
  const button = element("button", { type: "button", className: "quiet" }, "Read aloud");
  button.onclick = async () => {
    button.disabled = true;
    try {
      const reply = await send("v1/audio/speech", { body: { input: text.slice(0, 4096).toWellFormed(), voice } });
      button.replaceWith(element("audio", { src: URL.createObjectURL(await reply.blob()), controls: true, autoplay: true }));
    } catch (error) {
      Object.assign(button, { disabled: false, textContent: `Read aloud (${error.message})` });
    }
  };
  return button;
}
