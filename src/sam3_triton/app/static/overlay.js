// What was found, drawn over the picture, and each prompt's count.
import { current, html, publish, subscribe, svg } from "./shared.js";

const MOST_TAGS = 30; // beyond this they would hide the picture: only the chosen one shows

export function mountOverlay(parts) {
  function draw({ prompts = [], objects = [], regions = [], view }) {
    const { width, height } = current("picture");
    const tint = (index) => ({ "--tint": prompts[index].colour, "--ink": prompts[index].ink });
    const shapes = regions.map((d, index) => svg("path", { class: "region", d, style: tint(index) }));
    const tags = [];
    // Large ones first, so that a small object inside a large one can still be tapped.
    for (const object of [...objects].sort((a, b) => b.area - a.area)) {
      const [x1, y1, x2, y2] = object.box;
      const shared = { "data-object": object.id, style: tint(object.prompt) };
      shapes.push(
        view === "boxes"
          ? svg("rect", { ...shared, x: x1, y: y1, width: x2 - x1, height: y2 - y1 })
          : svg("path", { ...shared, d: object.outline }),
      );
      const text = `${prompts[object.prompt].label} ${object.score.toFixed(2)}`;
      const atRightEdge = x1 > 0.8 * width;
      const place = {
        "--x": `${(100 * (atRightEdge ? x2 : x1)) / width}%`,
        "--y": `${(100 * y1) / height}%`,
        "--shift": atRightEdge ? "-100%" : "0",
      };
      tags.push(html("span", { ...shared, style: { ...shared.style, ...place } }, text));
    }
    parts.frame.dataset.view = view ?? "";
    parts.frame.classList.toggle("crowded", objects.length > MOST_TAGS);
    parts.shapes.setAttribute("viewBox", `0 0 ${width} ${height}`);
    parts.shapes.replaceChildren(...shapes);
    parts.tags.replaceChildren(...tags);
    const chip = ({ label, count }, index) =>
      html("span", { style: tint(index) }, html("bdi", {}, label), " ", html("b", {}, count));
    parts.counts.replaceChildren(...prompts.map(chip));
    mark();
  }

  function mark() {
    for (const node of parts.frame.querySelectorAll("[data-object]")) {
      node.classList.toggle("chosen", node.dataset.object === current("chosen"));
      node.classList.toggle("pointed", node.dataset.object === current("pointed"));
    }
    parts.frame.classList.toggle("focused", !!parts.frame.querySelector(".chosen"));
  }

  subscribe("picture", () => draw({}));
  subscribe("screen", (screen) => screen.picture === current("picture")?.token && draw(screen));
  subscribe("chosen", mark);
  subscribe("pointed", mark);
  subscribe("reveal", () => parts.frame.scrollIntoView({ block: "nearest" }));
  parts.shapes.onpointerover = (event) => publish("pointed", event.target.dataset.object);
  parts.shapes.onpointerleave = () => publish("pointed", null);
}
