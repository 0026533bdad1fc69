// Dragging example boxes. They are kept in the picture's pixels and placed in percentages,
// so the window's size never matters.
import { html, publish } from "./shared.js";

const LEAST_DRAG = 5; // screen pixels; anything shorter is a tap
const HOLD_MS = 300; // a finger that rests this long draws, whichever way it then goes
const KEY_Z = 90;

export function mountBoxes(parts, changed) {
  let size = { width: 1, height: 1 };
  let history = [[]];
  let positive = true;
  let drag = null;
  const list = () => history.at(-1);

  function commit(boxes) {
    history.push(boxes);
    render();
    changed();
  }

  function undo() {
    if (history.length === 1) return;
    history.pop();
    render();
    changed();
  }

  function outline(box, ...children) {
    const style = {
      left: `${(100 * box.x) / size.width}%`,
      top: `${(100 * box.y) / size.height}%`,
      width: `${(100 * box.w) / size.width}%`,
      height: `${(100 * box.h) / size.height}%`,
    };
    return html("div", { class: `box ${box.positive ? "pos" : "neg"}`, style }, ...children);
  }

  function removable(box, index) {
    const label = `Remove ${box.positive ? "positive" : "negative"} box ${index + 1}`;
    const onclick = () => commit(list().filter((other) => other !== box));
    return outline(box, html("button", { "aria-label": label, title: label, onclick }, "×"));
  }

  function render() {
    parts.boxes.replaceChildren(...list().map(removable));
    if (drag?.box) parts.boxes.append(outline(drag.box));
    parts.undo.disabled = history.length === 1;
    parts.clear.disabled = !list().length;
  }

  function pixelAt(event) {
    const frame = parts.frame.getBoundingClientRect();
    const along = (offset, shown, real) =>
      Math.round(Math.min(Math.max(offset / shown, 0), 1) * real);
    return {
      x: along(event.clientX - frame.left, frame.width, size.width),
      y: along(event.clientY - frame.top, frame.height, size.height),
    };
  }

  function follow(event) {
    const { down, from } = drag;
    const to = pixelAt(event);
    const [w, h] = [Math.abs(to.x - from.x), Math.abs(to.y - from.y)];
    const reach = Math.hypot(event.clientX - down.clientX, event.clientY - down.clientY);
    drag.moved ||= reach >= LEAST_DRAG;
    const box = { x: Math.min(from.x, to.x), y: Math.min(from.y, to.y), w, h };
    drag.box = drag.moved && w && h ? { ...box, positive: drag.positive } : null;
  }

  /** Whether a finger is setting off to scroll: at once, and steeply up or down. */
  function scrolls({ pointerType, timeStamp, clientX, clientY }) {
    const { down, moved } = drag;
    const [across, along] = [Math.abs(clientX - down.clientX), Math.abs(clientY - down.clientY)];
    const steep = along >= LEAST_DRAG && along > 2 * across;
    return pointerType === "touch" && !moved && steep && timeStamp - down.timeStamp < HOLD_MS;
  }

  function abandon() {
    drag = null;
    render();
  }

  parts.frame.onpointerdown = (event) => {
    if (!event.isPrimary) return abandon(); // a second finger is a pinch
    if (event.target.closest("button") || event.button === 1) return;
    const opposite = event.shiftKey || event.button === 2;
    drag = { down: event, from: pixelAt(event), positive: positive && !opposite };
    parts.frame.setPointerCapture(event.pointerId);
    document.activeElement.blur(); // a finger or a pen would leave the keys with the phrase
  };
  parts.frame.onpointermove = (event) => {
    if (drag?.down.pointerId !== event.pointerId) return;
    if (scrolls(event)) return abandon();
    follow(event);
    render();
  };
  const holdPageStill = (event) => drag?.moved && event.preventDefault();
  parts.frame.addEventListener("touchmove", holdPageStill, { passive: false });
  parts.frame.onpointerup = (event) => {
    if (drag?.down.pointerId !== event.pointerId) return;
    follow(event);
    const { box, moved, down } = drag;
    abandon();
    if (box) commit([...list(), box]);
    else if (!moved) publish("tap", down.target);
  };
  parts.frame.onpointercancel = abandon;
  parts.frame.oncontextmenu = (event) => event.preventDefault();

  function setPositive(value) {
    positive = value;
    parts.positive.setAttribute("aria-pressed", positive);
    parts.negative.setAttribute("aria-pressed", !positive);
  }
  parts.positive.onclick = () => setPositive(true);
  parts.negative.onclick = () => setPositive(false);
  parts.undo.onclick = undo;
  parts.clear.onclick = () => commit([]);
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && drag) abandon();
    const typing = event.target.matches("textarea, input[type=text], input[type=number]");
    // By the key's code: `key` differs under Caps Lock, and in scripts other than Latin.
    if (!(event.ctrlKey || event.metaKey) || event.keyCode !== KEY_Z || typing) return;
    event.preventDefault(); // or the browser undoes the last typing too, wherever the focus is
    if (!event.shiftKey) undo();
  });

  function reset(picture, boxes) {
    size = picture;
    history = [boxes];
    setPositive(true);
    abandon();
  }
  return { list, reset };
}
