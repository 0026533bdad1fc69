// Dragging example boxes, and telling a drag from a tap. Both are kept in the picture's pixels
// and placed in percentages, so the window's size never matters.
import { html, listenIn, publish } from "./shared.js";

const LEAST_DRAG = 5; // screen pixels; anything shorter is a tap
const HOLD_MS = 300; // a finger that rests this long draws, whichever way it then goes
const DOUBLE_TAP_MS = 300;

export function mountBoxes(parts, history) {
  let size = { width: 1, height: 1 };
  let positive = true;
  let drag = null;
  let tapped = null;
  const list = () => history.now().boxes;
  const commit = (boxes) => history.commit({ boxes });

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

  function tap({ down, from, positive }) {
    const { clientX, clientY, timeStamp, button } = tapped ?? {};
    const near = Math.hypot(down.clientX - clientX, down.clientY - clientY) < LEAST_DRAG;
    const again = near && down.button === button && down.timeStamp - timeStamp < DOUBLE_TAP_MS;
    tapped = down;
    const [x, y] = [Math.min(from.x, size.width - 1), Math.min(from.y, size.height - 1)];
    if (!again) publish("tap", { down, click: { x, y, positive } }); // or one object would be two
  }

  function abandon() {
    drag = null;
    render();
  }

  parts.frame.onpointerdown = (event) => {
    if (!event.isPrimary) return abandon(); // a second finger is a pinch
    if (event.target.closest("button") || event.button === 1) return;
    const opposite = event.shiftKey || event.ctrlKey || event.button === 2; // Ctrl, on a Mac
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
    const ended = drag;
    abandon();
    if (ended.box) commit([...list(), ended.box]);
    else if (!ended.moved) tap(ended);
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
  listenIn("image", "keydown", (event) => event.key === "Escape" && drag && abandon());
  history.watch(render);

  function reset(picture) {
    size = picture;
    setPositive(true);
    abandon();
  }
  return { reset, setPositive };
}
