// The video tab: adding a clip, starting a run and watching it. It is built when first opened.
import { call, current, html, listenIn, partsOf, subscribe } from "../shared.js";
import { mountPicker } from "./picker.js";
import { mountReport } from "./report.js";
import { json, notes, release, upload } from "./requests.js";

const BUSY_POLL_MS = 400;
const IDLE_POLL_MS = 10_000; // only to say that this page is still open
const REPLACE = "Replace this clip? Its run has not been downloaded, and will be lost.";

export function mount(element) {
  let built = false;
  subscribe("tab", (tab) => tab === "video" && build());
  async function build() {
    if (built) return;
    built = true;
    try {
      const template = await (await call("static/video/tab.html")).text();
      element.replaceChildren(document.createRange().createContextualFragment(template));
      start(partsOf(element));
    } catch (error) {
      built = false;
      element.replaceChildren(error.message);
    }
  }
}

function start(parts) {
  let file = null; // the browser's own, to send again if the app loses it
  let clip = null; // the app's last word on it
  let sending = null; // {name, share, abort}
  let problem = "";
  let asked = 0; // so that a late answer cannot undo a newer one
  let timer;
  let own = false; // the clip is the visitor's, not the example
  const running = () => !!clip?.run && clip.run.phase !== "ended";
  const report = mountReport(parts);
  const atStake = () => own && (running() || report.unsaved());
  const picker = mountPicker(parts, say);

  function say(text) {
    problem = text;
    render();
    if (text) parts.messages.scrollIntoView({ block: "nearest" });
  }

  function render() {
    const busy = !!sending || running();
    parts.root.dataset.mode = clip ? "clip" : "empty";
    parts.root.setAttribute("aria-busy", busy);
    parts.run.hidden = busy;
    parts.cancel.hidden = parts.working.hidden = !busy;
    parts.cancel.disabled = !sending && !!clip?.run?.stopping;
    if (busy) {
      const [text, share] = sending ? sendingProgress(sending) : runProgress(clip);
      parts.progress.textContent = text;
      if (share) parts.bar.value = share;
      else parts.bar.removeAttribute("value");
    }
    const errors = [current("status")?.no_video, problem, clip?.run?.failure].filter(Boolean);
    notes(parts.messages, [
      ...[...new Set(errors)].map((text) => ({ kind: "error", text })),
      ...(clip?.faults ?? []).map((text) => ({ kind: "warning", text })),
    ]);
    if (!clip) return;
    const count = `${clip.frames.toLocaleString("en")} frames${clip.counted ? "" : " so far"}`;
    parts.caption.textContent = `${clip.name} · ${clip.width} × ${clip.height} · ${count}`;
    parts.soundRow.hidden = !clip.has_sound;
    picker.update(clip);
    report.update(clip, running());
    parts.examples.hidden = own; // one would replace the clip
    const [was, is] = [clip.result?.order, settings()];
    const differs = (key) => JSON.stringify(was[key]) !== JSON.stringify(is[key]);
    parts.stale.hidden = !was || !Object.keys(was).some(differs);
  }

  function take(state) {
    clip = state;
    render();
    pollLater();
  }

  function pollLater() {
    clearTimeout(timer);
    timer = setTimeout(poll, running() || !clip.counted ? BUSY_POLL_MS : IDLE_POLL_MS);
  }

  /** Call one of the routes that answer with the clip's state. */
  async function ask(route, options) {
    const turn = ++asked;
    clearTimeout(timer);
    try {
      const state = await (await call(`clips/${clip.token}${route}`, options)).json();
      if (turn === asked) take(state);
    } catch (error) {
      if (turn !== asked) return;
      if (error.status !== 404) pollLater();
      throw error;
    }
  }

  let unreachable = "";
  async function poll() {
    try {
      await ask("");
      if (unreachable && problem === unreachable) say("");
    } catch (error) {
      if (error.status === 404) return restore();
      problem = unreachable = error.message;
      render();
    }
  }

  /** The app has restarted, or took this page for closed. The clicks and settings stay. */
  async function restore() {
    const lost = running() || clip.result;
    clip = { ...clip, run: null, result: null };
    const restored = !sending && (await open(file, { keepWork: true }));
    if (restored && lost) say("The app no longer has the last run. Run it again.");
    return restored;
  }

  /** If the file is refused, the present clip and the work on it stay. */
  async function open(chosen, { keepWork, example } = {}) {
    if (current("status")?.no_video) return false;
    if (!keepWork && atStake() && !confirm(REPLACE)) return false;
    sending?.abort.abort();
    const mine = (sending = { name: chosen.name, share: 0, abort: new AbortController() });
    say("");
    try {
      const state = await upload(chosen, mine.abort.signal, (share) => {
        mine.share = share;
        render();
      });
      release(clip);
      asked++;
      [file, sending] = [chosen, null];
      if (!keepWork) own = !example;
      picker.open(state, keepWork);
      take(state);
      return true;
    } catch (error) {
      if (sending !== mine) return false;
      sending = null;
      say(mine.abort.signal.aborted ? "" : error.message);
      return false;
    }
  }

  function order() {
    const { phrases, conf, stride } = parts;
    if (!clip) throw new Error("Add a clip first, or choose an example.");
    if (!phrases.value.trim() && !picker.objects().length) {
      throw new Error("Type what to follow, or click an object in the clip.");
    }
    if (!(conf.valueAsNumber >= conf.min && conf.valueAsNumber <= conf.max)) {
      throw new Error(`The confidence must be a number from ${conf.min} to ${conf.max}.`);
    }
    if (!stride.value || !stride.checkValidity()) {
      throw new Error(`Analyse one frame in 1 to ${stride.max}, a whole number.`);
    }
    return settings();
  }

  function settings() {
    const { phrases, conf, stride, sound } = parts;
    return {
      phrases: phrases.value,
      objects: picker.objects(),
      at: picker.objects().length ? picker.at() : 0,
      conf: conf.valueAsNumber,
      effect: parts.root.querySelector("[name=effect]:checked").value,
      stride: stride.valueAsNumber,
      sound: sound.checked || !clip.has_sound,
    };
  }

  let starting = false;
  async function run() {
    if (starting || sending || running()) return;
    starting = true;
    say("");
    const send = () => ask("/run", json(order()));
    try {
      await send().catch(async (error) => {
        if (error.status !== 404) throw error;
        if (await restore()) await send().then(() => say(""));
      });
    } catch (error) {
      say(error.message);
    }
    starting = false;
  }

  async function tryExample({ phrases, objects, at, conf, effect, stride }) {
    const blob = await (await call("example-clip")).blob();
    if (!(await open(new File([blob], "shapes.mp4"), { example: true }))) return;
    [parts.phrases.value, parts.conf.value, parts.stride.value] = [phrases, conf, stride];
    parts.root.querySelector(`[name=effect][value=${effect}]`).checked = true;
    picker.set(objects, at);
    await run();
  }

  let examplesRoute = "";
  subscribe("status", async ({ ready, no_video, no_tracker }) => {
    parts.root.classList.toggle("unusable", !!no_video);
    render();
    const route = `example-clip/orders?can_click=${!no_tracker}`;
    if (!ready || no_video || route === examplesRoute) return;
    const orders = await call(route).then((reply) => reply.json(), () => null);
    if (!orders) return;
    examplesRoute = route;
    const button = (example) => {
      const onclick = () => tryExample(example).catch((error) => say(error.message));
      return html("button", { onclick }, example.title);
    };
    parts.examples.replaceChildren(html("span", {}, "Examples"), ...orders.map(button));
  });

  parts.root.addEventListener("input", render);
  parts.form.onsubmit = (event) => {
    event.preventDefault();
    run();
  };
  parts.cancel.onclick = () =>
    sending ? sending.abort.abort() : ask("/run", { method: "DELETE" }).catch(poll);
  parts.choose.onclick = parts.invitation.onclick = () => parts.input.click();
  parts.input.onchange = () => {
    if (parts.input.files.length) open(parts.input.files[0]);
    parts.input.value = ""; // or choosing the same file again would do nothing
  };
  for (const [type, carrier] of [["drop", "dataTransfer"], ["paste", "clipboardData"]]) {
    listenIn("video", type, (event) => {
      parts.root.classList.remove("dropping");
      const { files, types } = event[carrier];
      // Office programs put a picture of copied text beside the text itself.
      if (!files.length || (type === "paste" && types.includes("text/html"))) return;
      event.preventDefault();
      open(files[0]);
    });
  }
  listenIn("video", "dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    parts.root.classList.add("dropping");
  });
  listenIn("video", "dragleave", () => parts.root.classList.remove("dropping"));
  addEventListener("beforeunload", (event) => atStake() && event.preventDefault());
  addEventListener("pagehide", () => release(clip));
  addEventListener("pageshow", () => clip && poll());
  render();
}

const sendingProgress = ({ name, share }) =>
  share < 1 ? [`Sending ${name}: ${Math.round(100 * share)}%`, share] : [`Opening ${name}…`];

function runProgress({ run, frames, counted }) {
  if (run.stopping) return ["Stopping, and keeping the frames so far…"];
  if (run.phase === "waiting") return ["Waiting for other runs to end…"];
  if (!run.frames) return ["Looking at the first frames…"];
  if (!counted) return [`${run.frames} frames`];
  const seconds = Math.ceil((frames - run.frames) / run.rate);
  const left = seconds < 90 ? `${seconds} s` : `${Math.round(seconds / 60)} min`;
  return [`${run.frames} of ${frames} frames, about ${left} left`, run.frames / frames];
}
