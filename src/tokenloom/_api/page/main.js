// Asks for the key if there is one, and polls the server while the page is in view.

const POLL_MILLISECONDS = 1000;
const PATIENCE_MILLISECONDS = 4000; // a frozen server accepts a connection, and never answers

function showStatus(text) {
  if (byId("status").textContent !== text) byId("status").textContent = text; // or it is read out again
  byId("status").classList.toggle("good", text === "ready");
}

function showModels({ models, model }) {
  const picker = byId("models");
  byId("model").textContent = model;
  byId("model").hidden = models.length > 1;
  picker.hidden = models.length <= 1;
  if (JSON.stringify([...picker.options].map((option) => option.value)) !== JSON.stringify(models)) {
    picker.replaceChildren(...models.map((name) => new Option(name, name)));
  }
  if (picker.value !== model) picker.value = model;
  chosenModel = picker.hidden ? "" : model;
}

function showState(state) {
  const wasHidden = byId("main").hidden;
  byId("unlock").hidden = true;
  byId("main").hidden = false;
  showModels(state);
  byId("attach").hidden = !state.takes_images;
  byId("facts").textContent = state.facts.join(" · ");
  byId("cannot-chat").textContent = `This model cannot chat. ${state.cannot_chat}`;
  byId("cannot-chat").hidden = !state.cannot_chat;
  byId("messages").hidden = byId("controls").disabled = Boolean(state.cannot_chat);
  showStatus(state.status);
  plotState(state);
  if (!wasHidden) return;
  byId("message").focus({ preventScroll: true });
  scrollToEnd();
}

/** Resolves once the user has typed a key. */
function askForKey() {
  showStatus("locked");
  byId("key-problem").textContent = apiKey ? "That key was refused." : "";
  byId("main").hidden = true;
  byId("unlock").hidden = false;
  byId("key").focus();
  return new Promise((resolve) => {
    byId("unlock").onsubmit = (event) => {
      event.preventDefault();
      apiKey = byId("key").value.trim();
      byId("key").value = "";
      resolve();
    };
  });
}

let pollNow = () => {};
byId("models").addEventListener("change", () => {
  chosenModel = byId("models").value;
  save();
  interruptPlots(true);
  pollNow();
});

restore();
for (;;) {
  const model = chosenModel;
  try {
    if (document.hidden) {
      interruptPlots();
    } else {
      const path = model ? `page/state?model=${encodeURIComponent(model)}` : "page/state";
      const state = await (await call(path, undefined, AbortSignal.timeout(PATIENCE_MILLISECONDS))).json();
      if (model !== chosenModel) continue;
      showState(state);
    }
  } catch (error) {
    interruptPlots();
    if (error.status === 401) {
      await askForKey();
      continue;
    }
    showStatus(error.status ? error.message : "unreachable");
  }
  await new Promise((resolve) => setTimeout((pollNow = resolve), POLL_MILLISECONDS));
}
