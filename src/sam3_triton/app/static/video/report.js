// A run's result: the player, the counts, the moments to review, the downloads and the command.
import { address, html, subscribe } from "../shared.js";
import { notes } from "./requests.js";

const VIDEOS = { mark: "Marked MP4", blur: "Blurred MP4", fill: "Filled MP4" };
const UNPLAYABLE = "This browser cannot play the result. Download it, and open it in a player.";

export function mountReport(parts) {
  const { player } = parts;
  let shown = null;
  let saved = null; // the id of the last result that was downloaded

  function view(name) {
    parts.root.dataset.view = name;
    parts.showClip.setAttribute("aria-pressed", name === "clip");
    parts.showResult.setAttribute("aria-pressed", name === "result");
    if (name === "clip") player.pause();
  }

  function moment({ start, text }) {
    const onclick = () => {
      view("result");
      player.pause();
      player.currentTime = start + 0.001; // inside the frame, however the time was rounded
      player.scrollIntoView({ block: "nearest" });
    };
    return html("li", {}, html("button", { onclick }, text));
  }

  function show(token, { id, order, facts, counts, messages, doubts, downloads }) {
    const link = (kind) => address(`clips/${token}/results/${id}/${kind}`);
    const labels = { output: VIDEOS[order.effect], jsonl: "JSON Lines", mot: "MOT" };
    const total = counts.reduce((sum, [, count]) => sum + count, 0);
    parts.total.textContent = `${total} object${total === 1 ? "" : "s"}`;
    const chip = ([label, count]) => html("span", {}, html("bdi", {}, label), " ", html("b", {}, count));
    parts.counts.replaceChildren(...counts.map(chip));
    parts.facts.textContent = facts;
    notes(parts.notes, messages);
    parts.review.hidden = !doubts.length;
    parts.doubts.replaceChildren(...doubts.map(moment));
    const anchor = ([kind, name]) => html("a", { href: link(kind), download: name }, labels[kind]);
    parts.downloads.replaceChildren(...Object.entries(downloads).map(anchor));
    if (downloads.output) player.src = link("output");
  }

  function update({ token, run, result }, running) {
    const command = (running ? run : result)?.command ?? "";
    parts.shell.hidden = !command;
    if (parts.command.textContent !== command) parts.command.textContent = command;
    // An earlier result is out of sight meanwhile, or it could be taken for the new one.
    const wanted = running ? null : result;
    if (wanted?.id === shown?.id) return;
    shown = wanted;
    player.removeAttribute("src");
    player.load();
    if (shown) show(token, shown);
    parts.report.hidden = !shown;
    parts.views.hidden = !shown?.downloads.output;
    view(!parts.views.hidden && shown.id === run.id ? "result" : "clip");
  }

  parts.downloads.onclick = ({ target }) => target.href && void (saved = shown.id);
  parts.showClip.onclick = () => view("clip");
  parts.showResult.onclick = () => view("result");
  player.onerror = () =>
    shown && notes(parts.notes, [{ kind: "error", text: UNPLAYABLE }, ...shown.messages]);
  parts.copy.onclick = () => {
    getSelection().selectAllChildren(parts.command); // all that can be done without HTTPS
    navigator.clipboard?.writeText(parts.command.textContent);
  };
  subscribe("tab", (tab) => tab === "video" || player.pause());
  return { update, unsaved: () => !!shown && shown.id !== saved };
}
