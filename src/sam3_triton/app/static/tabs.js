// Which tab is open. Both keep their work meanwhile, and `#video` in the address opens the second.
import { html, publish } from "./shared.js";

const NAMES = { image: "Image", video: "Video" };

export function tabs() {
  const buttons = Object.entries(NAMES).map(([tab, name]) =>
    html("button", { role: "tab", "data-tab": tab, onclick: () => choose(tab) }, name),
  );

  function show(tab) {
    document.body.dataset.tab = tab;
    for (const button of buttons) button.setAttribute("aria-selected", button.dataset.tab === tab);
    publish("tab", tab);
  }

  function choose(tab) {
    if (tab === document.body.dataset.tab) return;
    history.replaceState(null, "", tab === "video" ? "#video" : location.pathname + location.search);
    show(tab);
  }

  const follow = () => show(location.hash === "#video" ? "video" : "image");
  addEventListener("hashchange", follow);
  follow();
  return html("nav", { id: "tabs", role: "tablist" }, ...buttons);
}
