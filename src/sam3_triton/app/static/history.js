// The visitor's boxes and edits, and Undo. Neither list is ever changed in place.
import { isTyping, listenIn } from "./shared.js";

const KEY_Z = 90;

export function mountHistory(parts, changed) {
  let steps = [{ boxes: [], edits: [] }];
  const watchers = [];
  const now = () => steps.at(-1);

  function render() {
    parts.undo.disabled = steps.length === 1;
    parts.clear.disabled = !now().boxes.length && !now().edits.length;
    for (const watcher of watchers) watcher();
  }

  function commit(change) {
    steps.push({ ...now(), ...change });
    render();
    changed();
  }

  function undo() {
    if (steps.length === 1) return;
    steps.pop();
    render();
    changed();
  }

  function reset(boxes) {
    steps = [{ boxes, edits: [] }];
    render();
  }

  parts.undo.onclick = undo;
  parts.clear.onclick = () => commit({ boxes: [], edits: [] });
  listenIn("image", "keydown", (event) => {
    // By the key's code: `key` differs under Caps Lock, and in scripts other than Latin.
    if (!(event.ctrlKey || event.metaKey) || event.keyCode !== KEY_Z || isTyping(event)) return;
    event.preventDefault(); // or the browser undoes the last typing too, wherever the focus is
    if (!event.shiftKey) undo();
  });
  return { now, commit, reset, watch: (watcher) => watchers.push(watcher) };
}
