// The table, downloads and timings. The component's value is the screen that Python sent.
import { call, choose, current, html, publish, save, subscribe } from "./shared.js";

const DOWNLOADS = { picture: "Picture", coco: "COCO JSON", cutouts: "Cut-outs" };
const COLUMNS = ["#", "Object", "Score", "Box (x1, y1, x2, y2)"];

export function mount(element, props, watch) {
  const rows = html("tbody");
  const head = html("thead", {}, html("tr", {}, ...COLUMNS.map((name) => html("th", {}, name))));
  const table = html("div", { class: "scroller" }, html("table", { id: "objects" }, head, rows));
  const title = html("h2");
  const timings = html("dl", { id: "timings" });
  const buttons = Object.entries(DOWNLOADS).map(([kind, label]) =>
    html("button", { onclick: (event) => download(kind, event.currentTarget) }, label),
  );
  const sections = html(
    "div",
    {},
    table,
    html("h2", {}, "Download"),
    html("div", { class: "group", id: "downloads" }, ...buttons),
    html("h2", {}, "Timings"),
    timings,
  );
  element.append(html("section", { class: "sam3", id: "results" }, title, sections));

  async function download(kind, button) {
    const { picture, downloads } = current("screen");
    button.setAttribute("aria-busy", true);
    if (current("problem")) publish("problem", null);
    try {
      save(await (await call(`pictures/${picture}/downloads/${kind}`)).blob(), downloads[kind]);
    } catch (error) {
      publish("problem", error.message);
      if (error.status === 404) publish("stale");
    }
    button.setAttribute("aria-busy", false);
  }

  function row(object, index, prompts) {
    const { label, colour } = prompts[object.prompt];
    const cells = [
      index + 1,
      html("bdi", { style: { "--tint": colour } }, label),
      object.score.toFixed(3),
      object.box.map(Math.round).join(", "),
    ];
    const pick = () => {
      choose(object.id);
      if (current("chosen")) publish("reveal");
    };
    const attributes = {
      "data-object": object.id,
      tabindex: 0,
      onclick: pick,
      onkeydown: (event) => event.key === "Enter" && pick(),
      onpointerenter: () => publish("pointed", object.id),
      onpointerleave: () => publish("pointed", null),
    };
    return html("tr", attributes, ...cells.map((cell) => html("td", {}, cell)));
  }

  function timing([stage, ms], longest) {
    const bar = { "--share": `${(100 * ms) / longest}%` };
    return [html("dt", {}, stage), html("dd", { style: bar }, `${ms.toFixed(1)} ms`)];
  }

  function show({ objects, prompts, timings: times = [], downloads = {} }) {
    const count = objects?.length;
    title.textContent = objects
      ? `${count} object${count === 1 ? "" : "s"}`
      : "What is found will be listed here";
    sections.hidden = !objects;
    table.hidden = !count;
    rows.replaceChildren(...(objects ?? []).map((object, index) => row(object, index, prompts)));
    Object.keys(DOWNLOADS).forEach((kind, index) => (buttons[index].disabled = !downloads[kind]));
    const longest = Math.max(...times.map(([, ms]) => ms));
    timings.replaceChildren(...times.flatMap((entry) => timing(entry, longest)));
    mark();
  }

  function mark() {
    for (const node of rows.children) {
      const chosen = node.dataset.object === current("chosen");
      node.setAttribute("aria-selected", chosen);
      if (!chosen) continue;
      // Not scrollIntoView: on a phone that would scroll the tapped object off the screen.
      const above = node.offsetTop - head.offsetHeight - table.scrollTop;
      const hidden = above < 0 || above > table.clientHeight - 2 * node.offsetHeight;
      if (hidden) table.scrollTop += above;
    }
  }

  show({});
  subscribe("chosen", mark);
  subscribe("picture", () => show({}));
  subscribe("screen", (screen) => screen.picture === current("picture")?.token && show(screen));
  const receive = () => props.value && publish("screen", JSON.parse(props.value));
  watch("value", receive);
  receive();
}
