// Asks for the key if there is one, and polls the server while the page is in view.

const POLL_MILLISECONDS = 1000;

function showStatus(text) {
  if (byId("status").textContent !== text) byId("status").textContent = text; // or it is read out again
  byId("status").classList.toggle("good", text === "ready");
}

function showState(state) {
  const wasHidden = byId("main").hidden;
  byId("unlock").hidden = true;
  byId("main").hidden = false;
  byId("model").textContent = state.model;
  byId("facts").textContent = state.facts.join(" · ");
  byId("cannot-chat").textContent = `This model cannot chat. ${state.cannot_chat}`;
  byId("cannot-chat").hidden = !state.cannot_chat;
  byId("messages").hidden = byId("controls").disabled = Boolean(state.cannot_chat);
  showStatus(state.status);
  plotState(state);
  if (wasHidden) byId("message").focus({ preventScroll: true });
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

for (;;) {
  try {
    if (!document.hidden) showState(await (await call("page/state")).json());
  } catch (error) {
    if (error.status === 401) {
      await askForKey();
      continue;
    }
    showStatus("unreachable");
  }
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
}
