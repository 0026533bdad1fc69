// The picture and the work on it. Python reads the component's value: {picture, boxes, edits}.
import { mountBoxes } from "./boxes.js";
import { mountClicks } from "./clicks.js";
import { mountHistory } from "./history.js";
import { mountOverlay } from "./overlay.js";
import { address, call, current, html, listenIn, partsOf, publish, save, subscribe } from "./shared.js";
import { mountSources } from "./sources.js";

export function mount(element, props) {
  const parts = partsOf(element);
  let picture = null;
  let opened = 0;
  let opening = false;
  let revision = 0;
  let waiting = false;
  let answered = []; // the last run's messages

  const busy = () => parts.root.setAttribute("aria-busy", true);
  // A problem stays until the visitor's next step, whatever answers arrive meanwhile.
  const moveOn = () => current("problem") && publish("problem", null);
  function begin() {
    moveOn();
    busy();
  }
  listenIn("image", "input", moveOn);
  listenIn("image", "click", (event) => event.target.closest("#ask button") && begin());
  listenIn("image", "keydown", ({ key, target, isComposing }) => {
    if (key === "Enter" && !isComposing && target.matches("#phrases input")) begin();
  });

  function ask() {
    if (!picture) return;
    waiting = false;
    busy();
    props.value = { picture: picture.token, ...history.now(), revision: ++revision };
  }
  const history = mountHistory(parts, () => {
    moveOn();
    ask();
  });
  const boxes = mountBoxes(parts, history);
  mountClicks(parts, history, () => boxes.setPositive(true));

  const release = (old) =>
    old && call(`pictures/${old.token}`, { method: "DELETE", keepalive: true }).catch(() => {});

  async function upload(file) {
    const limit = current("status")?.max_bytes ?? Infinity;
    if (file.size > limit) {
      const [size, most] = [file.size, limit].map((bytes) => bytes.toLocaleString("en"));
      throw new Error(`${file.name}: the image has ${size} bytes; the limit is ${most}`);
    }
    const route = `pictures?name=${encodeURIComponent(file.name)}`;
    const sent = await (await call(route, { method: "PUT", body: file })).json();
    // The app's rendering, never the browser's: they would disagree on rotation and formats.
    const preview = await (await call(`pictures/${sent.token}/preview`)).blob();
    return { ...sent, file, preview };
  }

  /** Show a file. If it is refused, the present picture and the work on it stay. */
  async function open(file, { example, keepWork } = {}) {
    const turn = ++opened;
    opening = true;
    if (!keepWork) moveOn(); // sending a dropped picture again is no step of theirs
    busy();
    try {
      const next = await upload(await file);
      if (turn !== opened) return release(next);
      release(picture);
      picture = next;
    } catch (error) {
      if (turn === opened) publish("problem", error.message);
      return;
    } finally {
      if (turn === opened) opening = false;
    }
    URL.revokeObjectURL(parts.image.src);
    parts.image.src = URL.createObjectURL(picture.preview);
    parts.frame.style.setProperty("--ratio", picture.width / picture.height);
    parts.file.textContent = `${picture.name} · ${picture.width} × ${picture.height}`;
    if (!keepWork) {
      boxes.reset(picture);
      history.reset(example?.boxes ?? []);
      publish("chosen", null);
      publish("pointed", null);
      document.querySelector("#conf button").click(); // the slider's own reset
    }
    answered = [];
    publish("picture", picture);
    stopCamera();
    if (example) useExample(example);
    ask();
  }

  function say() {
    parts.root.setAttribute("aria-busy", false);
    const problem = current("problem");
    const messages = problem ? [{ kind: "error", text: problem }, ...answered] : answered;
    const lines = messages.map(({ kind, text }) => html("p", { class: kind }, text));
    const before = parts.messages.textContent;
    parts.messages.replaceChildren(...lines);
    const urgent = waiting || messages.some(({ kind }) => kind === "error");
    if (urgent && parts.messages.textContent !== before) {
      parts.messages.scrollIntoView({ block: "nearest" });
    }
  }

  subscribe("problem", say);
  subscribe("screen", (screen) => {
    if (screen.picture !== (picture?.token ?? "")) return;
    // The app dropped the picture to make room. The browser still has the file.
    if (screen.forgotten) return opening || open(picture.file, { keepWork: true });
    waiting = screen.waiting;
    answered = screen.messages;
    say();
  });

  let examplesShown = "";
  subscribe("status", (status) => {
    waiting ||= status.gone; // what was asked while the app was away is lost
    if (waiting && (status.ready || status.refusing)) ask();
    if (!status.examples || JSON.stringify(status.examples) === examplesShown) return;
    examplesShown = JSON.stringify(status.examples);
    parts.examples.replaceChildren(...status.examples.map(exampleButton));
  });

  function exampleButton(example) {
    const route = `examples/${example.name}`;
    const download = async () => new File([await (await call(route)).blob()], example.name);
    return html(
      "button",
      { onclick: () => open(download(), { example }) },
      html("img", { src: address(route), alt: "" }),
      html("span", {}, example.title),
    );
  }

  parts.file.onclick = () => save(picture.file, picture.name);
  addEventListener("pagehide", () => release(picture));
  subscribe("stale", ask);
  const stopCamera = mountSources(parts, open);
  mountOverlay(parts);
}

/** Fill in Gradio's controls as a visitor would, so that they are set before the picture is. */
function useExample({ phrases, group_similar }) {
  const field = document.querySelector("#phrases input");
  field.value = phrases;
  field.dispatchEvent(new Event("input", { bubbles: true }));
  const group = document.querySelector("#group input");
  if (group.checked !== group_similar) group.click();
}
