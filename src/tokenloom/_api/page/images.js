// The images that wait to be sent with the next message, as data URLs.

const LONGEST_SIDE = 1536;
const SMALL_BYTES = 300_000; // a larger file is scaled down, so that the conversation fits the browser's storage
let attachments = [];

function picture(url) {
  return Object.assign(element("img", ""), { src: url, alt: "An attached image" });
}

function setAttachments(urls) {
  attachments = urls;
  const buttons = urls.map((url, index) => {
    const remove = button("×", () => setAttachments(attachments.filter((_, other) => other !== index)));
    remove.ariaLabel = "Remove this image";
    remove.prepend(picture(url));
    return remove;
  });
  byId("attachments").replaceChildren(...buttons);
}

async function dataUrl(file) {
  const image = await createImageBitmap(file); // fails unless it is an image
  if (file.size <= SMALL_BYTES && /^image\/(png|jpeg|webp|gif)$/.test(file.type)) {
    return new Promise((resolve, reject) => {
      const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
      reader.readAsDataURL(file);
    });
  }
  const scale = Math.min(1, LONGEST_SIDE / Math.max(image.width, image.height));
  const [width, height] = [image.width, image.height].map((side) => Math.ceil(side * scale));
  const context = Object.assign(element("canvas", ""), { width, height }).getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, width, height);
  context.drawImage(image, 0, 0, width, height);
  return context.canvas.toDataURL("image/jpeg", 0.9);
}

async function attach(files) {
  byId("note").textContent = byId("attach").hidden ? "This model takes no images." : "";
  for (const file of byId("attach").hidden ? [] : files) {
    try {
      const url = await dataUrl(file);
      setAttachments([...attachments, url]);
    } catch {
      byId("note").textContent = `${file.name} is not an image that this browser can read.`;
    }
  }
}

byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attach([...target.files]);
  target.value = ""; // or the same file could not be chosen again
});
byId("message").addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  if (files.length && !types.includes("text/plain")) attach([...files]); // copied cells come with a picture too
});
byId("chat").addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
byId("chat").addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});
