// Choosing a frame, and clicking objects in it. Clicks are kept in the upright frame's pixels.
import { call, current, html, isTyping, listenIn, svg } from "../shared.js";
import { json } from "./requests.js";

const NO_WORK = { at: 0, objects: [] }; // each object is a list of clicks, all in frame `at`
const KEY_Z = 90;
const written = (clicks) =>
  clicks.map(({ x, y, positive }) => `${positive ? "" : "neg:"}${x},${y}`).join(" ");

export function mountPicker(parts, say) {
  let clip = null;
  let shown = null; // {token, index} of the frame on screen, which lags behind the slider
  let steps = [NO_WORK];
  let outlined = { objects: null, shapes: [] };
  let chosen = -1;
  let armed = null; // "extend" or "another": what the next positive click does
  let positive = true;
  const now = () => steps.at(-1);
  const inView = () => shown?.token === clip.token && shown.index === now().at;

  /** One request at a time, however fast the slider moves. The last place counts. */
  let loading = false;
  async function load() {
    const [token, index] = [clip.token, parts.slider.valueAsNumber];
    if (loading || (shown?.token === token && shown.index === index)) return;
    loading = true;
    parts.still.setAttribute("aria-busy", true);
    try {
      const reply = await call(`clips/${token}/frames/${index}`);
      const before = parts.image.src;
      parts.image.src = URL.createObjectURL(await reply.blob());
      await parts.image.decode();
      URL.revokeObjectURL(before);
      shown = { token, index };
      const time = Number(reply.headers.get("Sam3-Time"));
      parts.place.textContent = `Frame ${index} · ${time.toFixed(2)} s`;
    } catch (error) {
      if (token === clip.token) return say(error.message);
    } finally {
      loading = false;
      parts.still.setAttribute("aria-busy", false);
    }
    render();
    load();
  }

  function goTo(index) {
    parts.slider.value = index;
    load();
  }

  async function outline() {
    const { at, objects } = now();
    if (!objects.length) return;
    try {
      const route = `clips/${clip.token}/frames/${at}/outlines`;
      const shapes = await (await call(route, json(objects.map(written)))).json();
      if (objects !== now().objects) return;
      outlined = { objects, shapes };
      render();
      const empty = shapes.findIndex(({ path }) => !path);
      if (empty >= 0) say(`The clicks leave nothing of object ${empty + 1}. Undo, or add to it.`);
    } catch (error) {
      if (objects === now().objects) say(error.message);
    }
  }

  function changed(choice = -1) {
    [chosen, armed] = [choice, null];
    say("");
    render();
    outline();
  }

  function commit(work, choice) {
    steps.push(work);
    changed(choice);
  }

  function undo() {
    if (steps.length === 1) return;
    steps.pop();
    if (now().objects.length) goTo(now().at);
    changed();
  }

  function remove() {
    if (chosen >= 0) commit({ ...now(), objects: now().objects.filter((_, n) => n !== chosen) });
  }

  function choose(index, arm = null) {
    [chosen, armed] = [index, arm];
    if (arm) setPositive(true);
    if (index >= 0) goTo(now().at);
    render();
  }

  function tap(event, wantsPositive) {
    const { at, objects } = now();
    if (loading || shown?.token !== clip.token) return;
    if (current("status")?.no_tracker) return say(current("status").no_tracker);
    if (objects.length && !inView()) {
      return say(`All clicks go in one frame. Go back to frame ${at}, or press Clear.`);
    }
    const frame = parts.still.getBoundingClientRect();
    const along = (share, size) => Math.min(Math.max(Math.floor(share * size), 0), size - 1);
    const click = {
      x: along((event.clientX - frame.left) / frame.width, clip.width),
      y: along((event.clientY - frame.top) / frame.height, clip.height),
      positive: wantsPositive,
    };
    const under = document
      .elementsFromPoint(event.clientX, event.clientY)
      .filter((node) => node.parentNode === parts.shapes)
      .map((node) => Number(node.dataset.index));
    const addTo = (index) => {
      const all = objects.map((clicks, n) => (n === index ? [...clicks, click] : clicks));
      commit({ at, objects: all }, index);
    };
    if (!click.positive) {
      const index = under.includes(chosen) ? chosen : (under[0] ?? chosen);
      if (index >= 0) addTo(index);
      else say("There is nothing to take away from. Click an object first.");
    } else if (armed === "extend") addTo(chosen);
    else if (under.length && !armed) choose(under[0]);
    else commit({ at: shown.index, objects: [...objects, [click]] }, objects.length);
  }

  function dot({ x, y, positive }) {
    const [left, top] = [(x + 0.5) / clip.width, (y + 0.5) / clip.height];
    const style = { left: `${100 * left}%`, top: `${100 * top}%` };
    return html("i", { class: positive ? "pos" : "neg", style }, positive ? "+" : "−");
  }

  function render() {
    const { at, objects } = now();
    // While a click is added to an object, the others' outlines still hold.
    const shapes = outlined.shapes.map((shape, n) =>
      outlined.objects[n][0] === objects[n]?.[0] ? shape : null,
    );
    const tint = (n) => ({ "--tint": shapes[n]?.colour ?? "gray" });
    const path = (shape, n) => {
      const kind = n === chosen ? "chosen" : "";
      return shape ? [svg("path", { d: shape.path, "data-index": n, class: kind, style: tint(n) })] : [];
    };
    parts.shapes.replaceChildren(...(inView() ? shapes.flatMap(path) : []));
    parts.dots.replaceChildren(...(inView() ? objects.flat().map(dot) : []));
    parts.undo.disabled = steps.length === 1;
    parts.clear.disabled = !objects.length;

    const toggle = (text, pressed, onclick, more) =>
      html("button", { "aria-pressed": pressed, onclick, ...more }, text);
    const chip = (_, n) =>
      toggle(`Object ${n + 1}`, n === chosen, () => choose(n === chosen ? -1 : n), {
        class: "chip",
        style: tint(n),
      });
    const arming = (text, arm) =>
      toggle(text, armed === arm, () => choose(chosen, armed === arm ? null : arm));
    const actions = [
      arming("Add to it", "extend"),
      arming("New object", "another"),
      html("button", { onclick: remove }, "Remove"),
    ];
    const focus = [...parts.objects.children].indexOf(document.activeElement);
    parts.objects.replaceChildren(
      objects.length
        ? html("button", { onclick: () => goTo(at), title: "Go there" }, `In frame ${at}`)
        : html("span", {}, "Type what to follow, or pick a frame and click the objects."),
      ...objects.map(chip),
      ...(chosen >= 0 ? actions : []),
    );
    parts.objects.children[focus]?.focus();
  }

  function setPositive(value) {
    positive = value;
    parts.positive.setAttribute("aria-pressed", positive);
    parts.negative.setAttribute("aria-pressed", !positive);
  }

  parts.still.onclick = (event) => {
    document.activeElement.blur(); // or the keys would stay with the phrase
    if (event.detail < 2) tap(event, positive && !event.shiftKey && !event.ctrlKey);
  };
  parts.still.oncontextmenu = (event) => {
    event.preventDefault();
    if (event.pointerType !== "touch") tap(event, false);
  };
  parts.slider.oninput = load;
  parts.back.onclick = () => goTo(parts.slider.valueAsNumber - 1);
  parts.forward.onclick = () => goTo(parts.slider.valueAsNumber + 1);
  parts.positive.onclick = () => setPositive(true);
  parts.negative.onclick = () => setPositive(false);
  parts.undo.onclick = undo;
  parts.clear.onclick = () => commit(NO_WORK);
  listenIn("video", "keydown", (event) => {
    if (!clip || parts.root.dataset.view !== "clip" || isTyping(event)) return;
    if (event.key === "Delete" || event.key === "Backspace") remove();
    if (event.key === "Escape") choose(-1);
    if (!(event.ctrlKey || event.metaKey) || event.keyCode !== KEY_Z) return;
    event.preventDefault();
    if (!event.shiftKey) undo();
  });

  function update(state) {
    clip = state;
    parts.slider.max = clip.frames - 1;
  }

  function open(state, keepWork) {
    update(state);
    parts.root.style.setProperty("--ratio", clip.ratio);
    parts.shapes.setAttribute("viewBox", `0 0 ${clip.width} ${clip.height}`);
    if (!keepWork) {
      [steps, chosen, armed] = [[NO_WORK], -1, null];
      parts.slider.value = 0;
      setPositive(true);
    }
    render();
    load();
  }

  /** From an example, which has one click on each object. */
  function set(texts, at) {
    const read = ([x, y]) => [{ x: Number(x), y: Number(y), positive: true }];
    if (texts.length) commit({ at, objects: texts.map((text) => read(text.split(","))) });
  }

  return { open, update, set, at: () => now().at, objects: () => now().objects.map(written) };
}
