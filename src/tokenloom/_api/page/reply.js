// One reply on the screen, and the probabilities of its tokens.

const RIVALS = 5;
const DRAW_MILLISECONDS = 60;
const runs = new WeakMap(); // each shaded element to its run: the fewest tokens that make whole characters
let chosen = null; // the element whose run the inspector shows

function shareRow(label, logprob, isPicked) {
  const share = 100 * Math.exp(logprob);
  const bar = element("i", "");
  bar.style.width = `${share}%`;
  const figure = element("span", "", share < 0.1 ? "<0.1%" : `${share.toFixed(1)}%`);
  const isPartial = label.startsWith("bytes:"); // part of a character, which comes escaped
  const spelling = element("code", "", isPartial ? label : JSON.stringify(label));
  return element("div", isPicked ? "rival picked" : "rival", spelling, bar, figure);
}

function inspect(token, run = runs.get(token)) {
  chosen?.classList.remove("chosen");
  chosen = token;
  token?.classList.add("chosen");
  byId("inspector").hidden = !run;
  if (!run) return;
  // A character of several tokens takes the place of its first, with the probability of all of them.
  const place = run.rivals.findIndex(([label]) => label === run.first);
  const rows = run.rivals.map(([label, logprob]) => shareRow(label, logprob, false));
  rows.splice(place < 0 ? rows.length : place, 1, shareRow(run.count > 1 ? run.text : run.first, run.logprob, true));
  const title = run.count > 1 ? `${run.count} tokens together, and the first one's rivals` : "The likeliest tokens here, before temperature";
  const close = button("Close", () => byId("inspector").classList.remove("asked"));
  byId("inspector").replaceChildren(element("h3", "", title, close), ...rows);
}

/** What to tell the user about a failed call. */
function advice(error) {
  if (error.status === 401) return "The API key was refused. Enter it again, then retry.";
  if (error.status === 429 || error.status >= 500) return `${error.message} Retry in a moment.`;
  if (error.status) return `${error.message} Edit the message or the settings, or start a new chat.`;
  return "The server cannot be reached. Check that it is running, then retry.";
}

class Reply {
  #turn;
  #text = element("div", "text");
  #thought = element("div", "thought");
  #fold = element("details", "", element("summary", "", "Reasoning"), this.#thought);
  #footer = element("footer", "");
  #blocks = new Map(); // from a block's place and source to its element, which is built only once
  #decoder = new TextDecoder();
  #bytes = []; // of the last run
  #askedAt = performance.now();
  #firstAt;
  #outcome = {};
  #timer;

  /** `turn` is plain data, which is kept across a reload: see `newReplyTurn`. */
  constructor(turn, retry) {
    this.#turn = turn;
    this.#text.tabIndex = 0;
    this.node = element("div", "reply", button("Retry", retry), this.#fold, this.#text, this.#footer);
    this.#draw();
  }

  add({ choices: [choice], usage }) {
    const turn = this.#turn;
    this.#firstAt ??= performance.now();
    if (usage) this.#outcome.tokens = usage.completion_tokens;
    if (!choice) return;
    turn.content += choice.delta.content ?? "";
    turn.reasoning += choice.delta.reasoning_content ?? "";
    for (const entry of choice.logprobs?.content ?? []) this.#addToken(entry);
    if (choice.finish_reason) this.#outcome.reason = choice.finish_reason;
    this.#timer ??= setTimeout(() => keepScrolled(() => this.#draw()), DRAW_MILLISECONDS);
  }

  end(error) {
    const turn = this.#turn;
    const { tokens = sum(turn.runs.map((run) => run.count)), reason } = this.#outcome;
    const facts = [`${tokens} token${tokens === 1 ? "" : "s"}`];
    if (tokens > 1) facts.push(`${rounded((1000 * (tokens - 1)) / (performance.now() - this.#firstAt))} tokens/s`);
    if (tokens) facts.push(`the first after ${rounded(this.#firstAt - this.#askedAt)} ms`);
    if (reason !== "stop") facts.push(reason === "length" ? "reached the length limit" : "stopped");
    if (turn.reasoning && !turn.content) facts.push("ended while thinking");
    turn.failed = Boolean(error) && error.name !== "AbortError";
    turn.footer = turn.failed ? advice(error) : facts.join(" · ");
    keepScrolled(() => this.#draw());
  }

  inspectFirst() {
    const token = this.#text.querySelector(".token");
    keepScrolled(() => inspect(token, token ? runs.get(token) : this.#turn.runs[0]));
  }

  #addToken({ token, logprob, bytes, top_logprobs }) {
    const all = this.#turn.runs;
    const lead = this.#bytes.findLastIndex((byte) => byte >> 6 !== 2);
    const isUnfinished = lead >= 0 && Math.clz32(~(this.#bytes[lead] << 24)) > this.#bytes.length - lead;
    if (!isUnfinished) {
      const rivals = top_logprobs.map((rival) => [rival.token, rival.logprob]);
      all.push({ text: "", first: token, logprob: 0, count: 0, rivals });
      this.#bytes = [];
    }
    this.#bytes.push(...bytes);
    const run = all.at(-1);
    run.text += this.#decoder.decode(new Uint8Array(bytes), { stream: true });
    run.logprob += logprob;
    run.count += 1;
  }

  #draw() {
    const { content, reasoning, footer, failed } = this.#turn;
    clearTimeout(this.#timer);
    this.#timer = undefined;
    const [thoughtLeaf, textLeaf] = shaders(this.#turn);
    this.#fold.hidden = !reasoning;
    this.#fold.firstChild.textContent = footer || content ? "Reasoning" : "Thinking…";
    this.#fold.ontoggle = () => this.#draw();
    if (this.#thought.textContent !== reasoning) this.#thought.replaceChildren(reasoning);
    if (this.#fold.open && !this.#thought.firstElementChild) this.#thought.replaceChildren(...thoughtLeaf({ text: reasoning, at: 0 }));

    const built = new Map();
    const nodes = [];
    let at = 0;
    for (const { start, end, build } of blocksOf(linesOf(content), textLeaf)) {
      const key = `${start} ${content.slice(start, end)}`;
      built.set(key, this.#blocks.get(key) ?? [new Text(content.slice(at, start)), build()]);
      nodes.push(...built.get(key));
      at = end;
    }
    this.#blocks = built;
    // Blocks that have not changed stay in place, with any selection in them.
    const kept = nodes.findIndex((node, index) => node !== this.#text.childNodes[index]);
    const from = kept < 0 ? nodes.length : kept;
    while (this.#text.childNodes.length > from) this.#text.lastChild.remove();
    this.#text.append(...nodes.slice(from), content.slice(at));

    this.#footer.textContent = footer;
    this.#footer.classList.toggle("problem", failed);
    this.node.ariaBusy = String(!footer);
  }
}

const newReplyTurn = () => ({ role: "assistant", content: "", reasoning: "", runs: [], footer: "", failed: false });

/** For the reasoning and the content, a function from a piece of it to nodes that its tokens shade. */
function shaders(turn) {
  const written = turn.runs.map((run) => run.text).join("");
  const runAt = turn.runs.flatMap((run) => Array(run.text.length).fill(run));
  let from = 0;
  return [turn.reasoning, turn.content].map((part) => {
    const offset = written.indexOf(part, from); // past the markers that the server took out
    from = Math.max(offset, 0) + part.length;
    return ({ text, at }) => {
      if (offset < 0) return [text];
      const nodes = [];
      for (let start = 0, end = 0; start < text.length; start = end) {
        const run = runAt[offset + at + start];
        while (end < text.length && runAt[offset + at + end] === run) end += 1;
        const token = element("span", "token", text.slice(start, end));
        token.style.setProperty("--surprise", Math.min(-run.logprob / 8, 0.6).toFixed(2));
        runs.set(token, run);
        nodes.push(token);
      }
      return nodes;
    };
  });
}

function scrollToEnd() {
  byId("messages").scrollTop = byId("messages").scrollHeight;
}

/** Follows the reply, unless the reader has scrolled up. */
function keepScrolled(change) {
  const list = byId("messages");
  const atEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 40;
  change();
  if (atEnd) scrollToEnd();
}

// A list that scrolls under a resting pointer must not take the inspector from the latest reply.
byId("messages").addEventListener("pointermove", ({ target }) => runs.has(target) && target !== chosen && inspect(target));
byId("messages").addEventListener("click", ({ target }) => {
  if (!runs.has(target)) return;
  byId("inspector").classList.add("asked"); // a narrow screen has room for it only on request
  inspect(target);
});
byId("messages").addEventListener("focusin", ({ target }) => {
  const first = target.matches(".text") && !target.contains(chosen) && target.querySelector(".token");
  if (first) inspect(first);
});
byId("messages").addEventListener("keydown", (event) => {
  if (!event.target.matches(".text")) return;
  const tokens = [...event.target.querySelectorAll(".token")];
  const from = Math.max(tokens.indexOf(chosen), 0);
  const token = tokens[{ ArrowLeft: from - 1, ArrowRight: from + 1, Home: 0, End: tokens.length - 1 }[event.key]];
  if (!token) return;
  event.preventDefault();
  byId("inspector").classList.add("asked");
  inspect(token);
  token.scrollIntoView({ block: "nearest" });
});
