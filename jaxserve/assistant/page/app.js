// The chat page: the list of chats, the composer, and a response as it arrives.

import { all, call, erase, follow, pause, upload } from "./api.js";
import * as chats from "./chats.js";
import { show } from "./items.js";
import { element } from "./markdown.js";

const TOOLS = { web_search: "Search the web", code_interpreter: "Run Python" };
const ENDINGS = { max_output_tokens: "Reached the length limit", content_filter: "Ended by the safety policy" };
const $ = (id) => document.getElementById(id);

let features = { tools: [], voices: [] };
let models = [];
let view; // the open chat: its `id`, what is `attached`, and whether it is `busy`. `left` aborts when another opens.

function tell(text) {
  Object.assign($("notice"), { textContent: text ?? "", hidden: !text });
}

// A handler whose failure is shown.
const handler = (work) => async (...given) => {
  try {
    await work(...given);
  } catch (error) {
    if (error.status === 401) $("key-field").hidden = false;
    if (error.name !== "AbortError") tell(error instanceof TypeError ? "The server cannot be reached." : error.message);
  }
};

async function connect() {
  $("key-field").hidden = !sessionStorage.getItem("key");
  [features, { data: models }] = await Promise.all([call("assistant"), call("v1/models")]);
  models = models.filter((each) => each.tasks.includes("generate"));
  $("model").replaceChildren(...models.map((each) => element("option", { value: each.id }, each.id)));
  const boxes = features.tools.filter((name) => name !== "file_search").map((name) =>
    element("label", {}, element("input", { type: "checkbox", value: name }), TOOLS[name] ?? name),
  );
  $("tools").replaceChildren(...boxes);
  await open(location.hash.slice(1));
}

async function open(id) {
  view?.left.abort();
  const chat = chats.find(id);
  const own = (view = { id: chat?.id, attached: [], busy: false, left: new AbortController() });
  history.replaceState(null, "", chat ? `#${id}` : location.pathname);
  $("messages").replaceChildren();
  tell();
  draw();
  if (!chat) return;
  if (models.some((each) => each.id === chat.model)) $("model").value = chat.model;
  const items = await all(`v1/conversations/${id}/items`);
  if (own !== view) return;
  const asked = chat.running && items.findIndex((each) => each.id === chat.running.question.id);
  items.slice(0, chat.running && asked >= 0 ? asked : undefined).forEach((each) => add(each));
  if (chat.running) await read(own, chat.running, add(chat.running.question));
}

function draw() {
  const rows = chats.list().map(({ id, title }) =>
    element(
      "li",
      { className: id === view.id ? "open" : "" },
      element("button", { type: "button", onclick: handler(() => open(id)) }, title),
      element("button", { type: "button", ariaLabel: `Delete ${title}`, onclick: handler(() => remove(id)) }, "×"),
    ),
  );
  $("chats").replaceChildren(...rows);
  const chips = view.attached.map((each) =>
    element("li", {}, each.name + (each.state ? ` (${each.state})` : ""), each.state ? [] : detacher(view, each)),
  );
  $("attached").replaceChildren(...chips);
  $("send").disabled = view.busy || view.attached.some((each) => each.state);
  $("send").hidden = !($("stop").hidden = !view.response);
}

function detacher(own, attachment) {
  const detach = async () => {
    await erase(`v1/files/${attachment.id}`);
    own.attached = own.attached.filter((each) => each !== attachment);
    draw();
  };
  return element("button", { type: "button", ariaLabel: `Remove ${attachment.name}`, onclick: handler(detach) }, "×");
}

async function remove(id) {
  const { title, store, files, running } = chats.find(id);
  if (!confirm(`Delete “${title}” and its files?`)) return;
  if (running) await erase(`v1/responses/${running.id}`);
  await Promise.all([
    erase(`v1/conversations/${id}`),
    store && erase(`v1/vector_stores/${store}`),
    ...files.map((each) => erase(`v1/files/${each}`)),
  ]);
  chats.forget(id);
  await (id === view.id ? open() : draw());
}

// Appends an item, or puts it in the place of an earlier form of it.
function add(item, earlier) {
  const scroll = $("scroll");
  const follows = scroll.scrollHeight - scroll.scrollTop - scroll.clientHeight < 80;
  const node = item instanceof Node ? item : show(item, features.voices[0]);
  if (earlier) earlier.replaceWith(node);
  else $("messages").append(node);
  if (follows) scroll.scrollTop = scroll.scrollHeight;
  return node;
}

// The view's chat, which the server is told of when it is first needed.
async function begin(own) {
  own.id ??= (await call("v1/conversations", { body: {} })).id;
  if (own === view) history.replaceState(null, "", `#${own.id}`);
  return chats.change(own.id, {});
}

async function attach(files) {
  const own = view;
  const added = files.map((file) => ({ file, name: file.name, state: "waiting" }));
  own.attached.push(...added);
  tell();
  for (const attachment of added) {
    attachment.state = "reading";
    draw();
    await handler(async () => {
      if (await take(own, attachment)) attachment.state = "";
    })();
    own.attached = own.attached.filter((each) => each !== attachment || !each.state);
    draw();
  }
}

// A recording becomes text to edit, an image a part of the message, and a document is searched from now on.
async function take(own, attachment) {
  const { file } = attachment;
  if (/^(audio|video)\//.test(file.type)) {
    const { text } = await upload("v1/audio/transcriptions", file, { model: "whisper-1" });
    if (!text) throw new Error(`No speech was heard in ${file.name}.`);
    $("text").value = `${$("text").value} ${text}`.trim();
    return false;
  }
  const isImage = file.type.startsWith("image/");
  if (isImage && !models.find((each) => each.id === $("model").value)?.sees_images) {
    const seeing = models.find((each) => each.sees_images);
    if (!seeing) throw new Error("No model on this server sees images.");
    $("model").value = seeing.id;
  }
  const { id } = await upload("v1/files", file, { purpose: isImage ? "vision" : "assistants" });
  const chat = chats.change((await begin(own)).id, { files: [...chats.find(own.id).files, id] });
  attachment.id = id;
  if (isImage || !features.tools.includes("file_search")) {
    attachment.part = isImage ? { type: "input_image", file_id: id } : { type: "input_file", file_id: id, filename: file.name };
    return true;
  }
  const store = chat.store ?? chats.change(own.id, { store: (await call("v1/vector_stores", { body: {} })).id }).store;
  let indexed = await call(`v1/vector_stores/${store}/files`, { body: { file_id: id } });
  while (indexed.status === "in_progress") indexed = await pause(250).then(() => call(`v1/vector_stores/${store}/files/${id}`));
  if (indexed.status !== "completed") throw new Error(indexed.last_error?.message ?? `${file.name} could not be read.`);
  chats.change(own.id, { searches: true });
  return true;
}

function toolsOf(chat) {
  const asked = [...$("tools").querySelectorAll(":checked")].map(({ value }) => {
    if (value === "code_interpreter") return { type: value, container: { type: "auto" } };
    return value in TOOLS ? { type: value } : { type: "mcp", server_label: value, require_approval: "never" };
  });
  return chat.searches ? [{ type: "file_search", vector_store_ids: [chat.store] }, ...asked] : asked;
}

async function ask() {
  const [own, text, parts] = [view, $("text").value.trim(), view.attached.flatMap((each) => each.part ?? [])];
  if ($("send").disabled || !(text || parts.length)) return;
  const id = `msg_${chats.randomId()}`;
  const question = { id, type: "message", role: "user", content: text ? [...parts, { type: "input_text", text }] : parts };
  const shown = add(question);
  let running;
  own.busy = true;
  $("text").value = "";
  tell();
  draw();
  try {
    const [chat, model] = [await begin(own), $("model").value];
    const body = { model, conversation: chat.id, input: [question], tools: toolsOf(chat), background: true };
    Object.assign(body, { temperature: $("temperature").valueAsNumber, safety_identifier: chats.user() });
    body.include = ["file_search_call.results"];
    running = { id: (await call("v1/responses", { body })).id, question };
    const title = chat.model ? chat.title : [...(text || own.attached[0].name)].slice(0, 60).join("");
    chats.change(chat.id, { title, model, running });
    own.attached = [];
  } catch (error) {
    takeBack(question, shown);
    throw error;
  } finally {
    own.busy = false;
    draw();
  }
  if (own === view) await read(own, running, shown);
}

// The server keeps no turn that failed, so its text goes back to where it can be sent again.
function takeBack(question, ...nodes) {
  nodes.forEach((node) => node.remove());
  $("text").value ||= question.content.at(-1).text ?? "";
}

async function read(own, running, shown) {
  const drafts = []; // by output index: the item, and its node
  const status = add(element("p", { className: "status" }, "Reading…"));
  const put = (index, item) => {
    drafts[index] = { item, node: add(item, drafts[index]?.node) };
    add(status);
  };
  let response, frame;
  const onConnected = (connected) => {
    status.textContent = !connected ? "The connection was lost. Reconnecting…" : drafts.length ? "" : "Reading…";
  };
  Object.assign(own, { busy: true, response: running.id });
  draw();
  try {
    for await (const event of follow(running.id, own.left.signal, onConnected)) {
      const draft = drafts[event.output_index];
      response = event.response ?? response;
      if (event.item) {
        put(event.output_index, event.item);
      } else if (["response.output_text.delta", "response.reasoning_text.delta"].includes(event.type)) {
        draft.item.content = [{ text: (draft.item.content?.[0]?.text ?? "") + event.delta }];
        cancelAnimationFrame(frame);
        frame = requestAnimationFrame(() => own === view && put(event.output_index, drafts[event.output_index].item));
      }
    }
    cancelAnimationFrame(frame);
    chats.change(own.id, { running: undefined });
    if (response.error) throw Object.assign(new Error(response.error.message), { failed: true });
    response.output.forEach((item, index) => put(index, item));
    status.textContent = summary(response);
  } catch (error) {
    if (error.failed || error.status === 404) {
      cancelAnimationFrame(frame);
      chats.change(own.id, { running: undefined });
      takeBack(running.question, shown, status, ...drafts.map((each) => each.node));
    }
    throw error;
  } finally {
    Object.assign(own, { busy: false, response: undefined });
    draw();
  }
}

function summary({ status, usage, incomplete_details: details, tokens_per_second: rate, turns_left_out: leftOut }) {
  return [
    status === "cancelled" ? "Stopped" : ENDINGS[details?.reason],
    `${usage?.output_tokens ?? 0} tokens`,
    rate && `${rate} tokens/s`,
    leftOut && `${leftOut} earlier turns did not fit`,
  ].filter(Boolean).join(" · ");
}

$("composer").onsubmit = handler((event) => (event.preventDefault(), ask()));
$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("text").addEventListener("paste", (event) => event.clipboardData.files.length && attach([...event.clipboardData.files]));
$("stop").onclick = handler(() => call(`v1/responses/${view.response}/cancel`, { body: {} }));
$("new").onclick = handler(() => open());
$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  attach([...$("files").files]);
  $("files").value = "";
};
$("key").onchange = handler(() => (sessionStorage.setItem("key", $("key").value.trim()), connect()));
document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
document.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});

view = { attached: [], left: new AbortController() };
handler(connect)();
