// The conversation. `turns` is what is shown, what is sent and what is kept across a reload.

const NUMBERS = ["temperature", "max_tokens", "seed"];
const FIELDS = ["system", "message", ...NUMBERS];
const STORAGE_KEY = `tokenloom chat ${location.pathname}`;
const STORAGE_VERSION = 1;
let turns = [];
let chosenModel = ""; // if the server has several
let running = null; // the AbortController of the reply under way

const isComposing = (event) => event.isComposing || event.keyCode === 229; // Safari ends a composition first

/** If the storage is too small, the probabilities are given up, and then the user is told. */
function save() {
  const fields = Object.fromEntries(FIELDS.map((id) => [id, byId(id).value]));
  for (const kept of [turns, turns.map((turn) => ({ ...turn, runs: [] }))]) {
    try {
      return localStorage.setItem(STORAGE_KEY, JSON.stringify({ version: STORAGE_VERSION, turns: kept, fields, chosenModel }));
    } catch {}
  }
  byId("note").textContent = "This browser cannot store the conversation, so a reload would lose the end of it.";
}

function restore() {
  byId("settings").open = !matchMedia("(max-width: 860px)").matches;
  try {
    const stored = JSON.parse(localStorage.getItem(STORAGE_KEY));
    if (stored?.version !== STORAGE_VERSION) return;
    for (const id of FIELDS) byId(id).value = stored.fields[id];
    chosenModel = stored.chosenModel;
    for (const turn of stored.turns) addTurn(turn.role === "user" ? turn : { ...turn, footer: turn.footer || "stopped" });
  } catch {
    dropFrom(0); // the storage is damaged, or forbidden
  }
}

function addTurn(turn) {
  const index = turns.push(turn) - 1;
  const reply = turn.role === "assistant" ? new Reply(turn, () => answerFrom(index)) : null;
  byId("messages").append(reply?.node ?? questionNode(turn, index));
  scrollToEnd();
  return reply;
}

function dropFrom(index) {
  running?.abort();
  turns.length = index;
  while (byId("messages").children.length > index) byId("messages").lastChild.remove();
  if (!chosen?.isConnected) inspect(null);
}

function questionNode(turn, index) {
  const node = element("div", "question");
  const pictures = element("div", "pictures", ...turn.images.map(picture));
  const show = () => node.replaceChildren(pictures, ...(turn.content ? [element("div", "user", turn.content)] : []), button("Edit", edit));
  function edit() {
    const field = Object.assign(element("textarea", ""), { value: turn.content, rows: 3, ariaLabel: "Edited text" });
    const form = element("form", "", field, button("Cancel", show), element("button", "primary", "Save"));
    sendsOnEnter(field, form, () => {
      if (!field.value.trim() && !turn.images.length) return;
      turn.content = field.value;
      show();
      answerFrom(index + 1);
    });
    node.replaceChildren(pictures, form);
    field.focus();
  }
  show();
  return node;
}

function sendsOnEnter(field, form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
    event.preventDefault();
    form.requestSubmit();
  });
}

function messagesOf({ role, content, images, reasoning }) {
  if (role === "assistant") {
    return content || reasoning ? [{ role, content, reasoning_content: reasoning || undefined }] : [];
  }
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return [{ role, content: parts.length ? [...parts, { type: "text", text: content }] : content }];
}

function chatRequest() {
  const system = byId("system").value ? [{ role: "system", content: byId("system").value }] : [];
  const messages = [...system, ...turns.flatMap(messagesOf)];
  const body = { messages, stream: true, stream_options: { include_usage: true }, logprobs: true, top_logprobs: RIVALS };
  if (chosenModel) body.model = chosenModel;
  for (const name of NUMBERS) {
    if (byId(name).value) body[name] = byId(name).valueAsNumber;
  }
  return body;
}

function setRunning(controller) {
  running = controller;
  const hadFocus = [byId("send"), byId("stop"), document.body].includes(document.activeElement);
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  if (hadFocus) byId("message").focus({ preventScroll: true });
}

/** Replaces the turns from `index` on with a new reply. */
async function answerFrom(index) {
  dropFrom(index);
  const controller = new AbortController();
  const reply = addTurn(newReplyTurn());
  setRunning(controller);
  save();
  try {
    const response = await call("v1/chat/completions", chatRequest(), controller.signal);
    for await (const event of events(response)) reply.add(event);
    reply.end();
  } catch (error) {
    reply.end(error);
  }
  if (running !== controller) return; // a retry or an edit has taken over
  if (reply.node.isConnected) reply.inspectFirst();
  setRunning(null);
  save();
}

sendsOnEnter(byId("message"), byId("compose"), () => {
  const content = byId("message").value;
  if (running || !(content.trim() || attachments.length)) return;
  addTurn({ role: "user", content, images: attachments });
  byId("message").value = byId("note").textContent = "";
  setAttachments([]);
  answerFrom(turns.length);
});
// Stop takes the place of Send, and so gets the second half of a double click.
byId("stop").addEventListener("click", (event) => event.detail < 2 && running?.abort());
document.addEventListener("keydown", (event) => event.key === "Escape" && !isComposing(event) && running?.abort());
byId("clear").addEventListener("click", () => {
  dropFrom(0);
  save();
  byId("message").focus();
});
byId("compose").addEventListener("change", save);
byId("compose").addEventListener("invalid", () => (byId("settings").open = true), true);
matchMedia("(max-width: 860px)").addEventListener("change", ({ matches }) => (byId("settings").open = !matches));
addEventListener("pagehide", () => (running || byId("message").value) && save());
