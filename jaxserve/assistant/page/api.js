// Calls to the server. Paths are relative, so the page also works under a proxy's prefix.

const LAST_EVENTS = ["response.completed", "response.incomplete", "response.failed"];
const SILENCE_MS = 45_000; // a connection can die without a sign
const GIVE_UP_MS = 600_000;

export class Refused extends Error {
  constructor(status, error) {
    super(error?.message ?? `The server answered with the status ${status}.`);
    this.status = status;
  }
}

export const pause = (ms) => new Promise((done) => setTimeout(done, ms));

export async function send(path, { method, body, signal } = {}) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  if (body && !(body instanceof FormData)) {
    headers["content-type"] = "application/json";
    body = JSON.stringify(body);
  }
  const reply = await fetch(path, { method: method ?? (body ? "POST" : "GET"), headers, body, signal });
  if (!reply.ok) throw new Refused(reply.status, (await reply.json().catch(() => null))?.error);
  return reply;
}

export const call = async (path, options) => (await send(path, options)).json();

export function upload(path, file, fields) {
  const body = new FormData();
  for (const [name, value] of Object.entries({ ...fields, file })) body.append(name, value);
  return call(path, { body });
}

export async function all(path) {
  const found = [];
  for (let page = { has_more: true, last_id: "" }; page.has_more; found.push(...page.data)) {
    page = await call(`${path}?order=asc&limit=100&after=${encodeURIComponent(page.last_id)}`);
  }
  return found;
}

// Deletes what may have gone already.
export async function erase(path) {
  try {
    await send(path, { method: "DELETE" });
  } catch (error) {
    if (error.status !== 404) throw error;
  }
}

// A background response's events, each once and in order, over as many connections as it takes.
export async function* follow(id, signal, onConnected) {
  let after = -1;
  for (let failures = 0, heard = Date.now(); ; failures++) {
    try {
      for await (const event of events(`v1/responses/${id}?stream=true&starting_after=${after}`, signal)) {
        if (event.type === "error") continue; // a last event follows, unless it is only this connection that failed
        [after, failures, heard] = [event.sequence_number, 0, Date.now()];
        onConnected(true);
        yield event;
        if (LAST_EVENTS.includes(event.type)) return;
      }
      const response = await call(`v1/responses/${id}`, { signal }); // a new server has it, but not its events
      if (failures && !["queued", "in_progress"].includes(response.status)) return yield { type: "ended", response };
    } catch (error) {
      const lasting = error.status < 500 && error.status !== 429;
      if (signal.aborted || lasting || Date.now() - heard > GIVE_UP_MS) throw error;
      onConnected(false);
    }
    await pause(Math.min(100 * 2 ** failures, 4000));
  }
}

async function* events(path, signal) {
  const own = new AbortController();
  let timer = setTimeout(() => own.abort(), SILENCE_MS);
  try {
    const reply = await send(path, { signal: AbortSignal.any([signal, own.signal]) });
    const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", part; !(part = await reader.read()).done; ) {
      clearTimeout(timer);
      timer = setTimeout(() => own.abort(), SILENCE_MS);
      const lines = (rest + part.value).split("\n");
      rest = lines.pop();
      for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
    }
  } finally {
    clearTimeout(timer);
    own.abort();
  }
}
