// What a click does, and the bar for the object that is singled out. An edit is as in edits.py.
import { choose, current, html, isTyping, listenIn, publish, subscribe } from "./shared.js";

const UNNAMED = "object";
const NOTHING_THERE = "There is nothing to take away from. Click an object first.";

export function mountClicks(parts, history, makePositive) {
  let added = 0;
  let armed = null; // the bar's button that decides what a positive click does
  let refusal = ""; // why the server cannot select
  const edits = () => history.now().edits;
  const screen = () =>
    current("screen")?.picture === current("picture")?.token ? (current("screen") ?? {}) : {};
  const asked = () => (screen().prompts ?? []).filter((p) => p.asked).map((p) => p.label);

  /** The object's edit, or a blank one. The screen may be behind, so the edits come first. */
  function editOf(id) {
    const edit = edits().find((other) => other.id === id);
    if (edit) return edit.clicks.length ? edit : null;
    const { objects, prompts } = screen();
    const object = objects?.find((other) => other.id === id && other.mask);
    if (!object) return null;
    const { label } = prompts[object.prompt];
    return { id, label, clicks: [], origin: { label, box: object.box, mask: object.mask } };
  }

  function save(edit) {
    const all = edits().map((other) => (other.id === edit.id ? edit : other));
    if (!all.includes(edit)) all.push(edit);
    history.commit({ edits: all.filter(({ origin, clicks }) => origin || clicks.length) });
  }

  function addClick(edit, click) {
    if (refusal) return publish("problem", refusal);
    if (!edit) return publish("problem", NOTHING_THERE);
    save({ ...edit, clicks: [...edit.clicks, click] });
    if (current("chosen") !== edit.id) publish("chosen", edit.id);
  }

  function addObject(click) {
    const label = asked().length === 1 ? asked()[0] : UNNAMED;
    addClick({ id: `added-${++added}`, label, clicks: [] }, click);
  }

  subscribe("tap", ({ down, click }) => {
    const chosen = editOf(current("chosen"));
    const under = document
      .elementsFromPoint(down.clientX, down.clientY)
      .map((node) => editOf(node.dataset.object))
      .filter(Boolean);
    if (!click.positive) {
      const onChosen = under.some(({ id }) => id === chosen?.id);
      addClick(onChosen ? chosen : (under[0] ?? chosen), click);
    } else if (chosen && armed === parts.extend) addClick(chosen, click);
    else if (under.length && !(chosen && armed)) choose(under[0].id);
    else if (chosen && refusal) publish("chosen", null);
    else addObject(click);
  });

  function dot({ x, y, positive }) {
    const { width, height } = current("picture");
    const style = { left: `${(100 * (x + 0.5)) / width}%`, top: `${(100 * (y + 0.5)) / height}%` };
    return html("i", { class: `click ${positive ? "pos" : "neg"}`, style }, positive ? "+" : "−");
  }

  function render() {
    parts.clicks.replaceChildren(...edits().flatMap(({ clicks }) => clicks.map(dot)));
    const edit = editOf(current("chosen"));
    parts.bar.hidden = !edit;
    if (!edit) return void (armed = null);
    const labels = new Set([edit.label, ...asked(), UNNAMED]);
    parts.label.replaceChildren(...[...labels].map((name) => new Option(name, name)));
    parts.label.disabled = !edit.clicks.length;
    for (const button of [parts.extend, parts.another]) {
      button.setAttribute("aria-pressed", armed === button);
    }
  }

  function remove() {
    const edit = editOf(current("chosen"));
    if (!edit) return;
    save({ ...edit, clicks: [] });
    publish("chosen", null);
  }

  for (const button of [parts.extend, parts.another]) {
    button.onclick = () => {
      if (refusal) return publish("problem", refusal);
      armed = armed === button ? null : button;
      makePositive();
      render();
    };
  }
  parts.label.onchange = () => save({ ...editOf(current("chosen")), label: parts.label.value });
  parts.remove.onclick = remove;
  parts.done.onclick = () => publish("chosen", null);
  listenIn("image", "keydown", (event) => {
    if (isTyping(event)) return;
    if (event.key === "Delete" || event.key === "Backspace") remove();
    if (event.key === "Escape") publish("chosen", null);
  });

  history.watch(render);
  subscribe("screen", render);
  subscribe("chosen", () => {
    armed = null;
    render();
  });
  subscribe("status", (status) => (refusal = status.no_clicks ?? refusal));
}
