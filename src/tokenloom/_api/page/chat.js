// The conversation, and the probabilities of its tokens.

const RIVALS = 5;
const entries = new WeakMap(); // each token's element to its logprobs
let conversation = [];
let running = null; // the AbortController of the reply under way
let chosen = null; // the token that the inspector shows

const percent = (logprob) => 100 * Math.exp(logprob);

function inspect(token) {
  chosen?.classList.remove("chosen");
  chosen = token;
  if (!token) return byId("inspector").replaceChildren();
  token.classList.add("chosen");
  const entry = entries.get(token);
  const isPicked = (rival) => rival.token === entry.token && rival.logprob === entry.logprob;
  const rivals = entry.top_logprobs.some(isPicked) ? entry.top_logprobs : [...entry.top_logprobs, entry];
  const rows = rivals.map((rival) => {
    const share = percent(rival.logprob);
    const bar = element("i", "");
    bar.style.width = `${share}%`;
    const figure = element("span", "", share < 0.1 ? "<0.1%" : `${share.toFixed(1)}%`);
    const isPartial = rival.token.startsWith("bytes:"); // part of a character, which comes escaped
    const spelling = element("code", "", isPartial ? rival.token : JSON.stringify(rival.token));
    return element("div", isPicked(rival) ? "rival picked" : "rival", spelling, bar, figure);
  });
  byId("inspector").replaceChildren(element("h3", "", "The likeliest tokens here, before temperature"), ...rows);
}

class Reply {
  content = "";
  #decoder = new TextDecoder(); // a character may span tokens, and shows with its last
  #text = element("div", "text");
  #footer = element("footer", "");
  #node = element("div", "reply", this.#text, this.#footer);
  #askedAt = performance.now();
  #firstAt;
  #outcome = {};

  constructor() {
    this.#text.tabIndex = 0;
    this.#node.ariaBusy = "true";
    keepScrolled(() => byId("messages").append(this.#node));
  }

  add({ choices: [choice], usage }) {
    this.#firstAt ??= performance.now();
    if (usage) this.#outcome.tokens = usage.completion_tokens;
    if (!choice) return;
    this.content += choice.delta.content ?? "";
    keepScrolled(() => this.#text.append(...(choice.logprobs?.content ?? []).map((entry) => this.#token(entry))));
    if (choice.finish_reason) this.#outcome.reason = choice.finish_reason;
    if (typeof choice.matched_stop === "number") this.#text.lastChild?.remove(); // the end-of-turn token
  }

  end(error) {
    const { tokens = this.#text.childElementCount, reason } = this.#outcome;
    const facts = [`${tokens} token${tokens === 1 ? "" : "s"}`];
    if (tokens > 1) facts.push(`${rounded((1000 * (tokens - 1)) / (performance.now() - this.#firstAt))} tokens/s`);
    if (tokens) facts.push(`the first after ${rounded(this.#firstAt - this.#askedAt)} ms`);
    if (reason !== "stop") facts.push(reason === "length" ? "reached the length limit" : "stopped");
    const failed = error && error.name !== "AbortError";
    this.#footer.classList.toggle("problem", Boolean(failed));
    keepScrolled(() => this.#footer.append(failed ? error.message : facts.join(" · ")));
    this.#node.ariaBusy = "false";
  }

  #token(entry) {
    const token = element("span", "token", this.#decoder.decode(new Uint8Array(entry.bytes), { stream: true }));
    token.style.setProperty("--surprise", Math.min(-entry.logprob / 8, 0.6).toFixed(2));
    entries.set(token, entry);
    return token;
  }
}

/** Follows the reply, unless the reader has scrolled up. */
function keepScrolled(change) {
  const list = byId("messages");
  const atEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 40;
  change();
  if (atEnd) list.scrollTop = list.scrollHeight;
}

function chatRequest(question) {
  const system = byId("system").value ? [{ role: "system", content: byId("system").value }] : [];
  const messages = [...system, ...conversation, question];
  const body = { messages, stream: true, stream_options: { include_usage: true }, logprobs: true, top_logprobs: RIVALS };
  for (const name of ["temperature", "max_tokens", "seed"]) {
    if (byId(name).value) body[name] = byId(name).valueAsNumber;
  }
  return body;
}

function setRunning(controller) {
  running = controller;
  const hadFocus = [byId("send"), byId("stop")].includes(document.activeElement);
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  if (hadFocus) byId("message").focus();
}

async function send() {
  const question = { role: "user", content: byId("message").value };
  if (running || !question.content.trim()) return;
  const kept = conversation; // "New chat" may replace it meanwhile
  byId("message").value = "";
  byId("inspector").hidden = false;
  byId("messages").append(element("div", "user", question.content));
  byId("messages").scrollTop = byId("messages").scrollHeight;
  const reply = new Reply();
  setRunning(new AbortController());
  try {
    const response = await call("v1/chat/completions", chatRequest(question), running.signal);
    for await (const event of events(response)) reply.add(event);
    reply.end();
  } catch (error) {
    reply.end(error);
    if (error.status) byId("message").value ||= question.content; // refused, so it can be edited
  }
  if (reply.content) kept.push(question, { role: "assistant", content: reply.content });
  if (!chosen) inspect(byId("messages").lastChild?.querySelector(".token"));
  setRunning(null);
}

byId("compose").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("compose").requestSubmit();
});
byId("stop").addEventListener("click", () => running?.abort());
document.addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
byId("clear").addEventListener("click", () => {
  running?.abort();
  conversation = [];
  byId("messages").replaceChildren();
  byId("inspector").hidden = true;
  inspect(null);
  byId("message").focus();
});

byId("messages").addEventListener("pointerover", ({ target }) => entries.has(target) && inspect(target));
byId("messages").addEventListener("focusin", ({ target }) => {
  if (target.matches(".text") && !target.contains(chosen)) inspect(target.firstChild);
});
byId("messages").addEventListener("keydown", (event) => {
  const text = event.target;
  const from = text.contains(chosen) ? chosen : text.firstChild;
  const moves = { ArrowLeft: from?.previousSibling, ArrowRight: from?.nextSibling, Home: text.firstChild, End: text.lastChild };
  if (!entries.has(moves[event.key])) return;
  event.preventDefault();
  inspect(moves[event.key]);
  chosen.scrollIntoView({ block: "nearest" });
});
