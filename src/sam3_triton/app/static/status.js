// The header: which model is answering, if any. Asking also keeps this visitor's picture alive.
import { call, current, html, publish } from "./shared.js";
import { tabs } from "./tabs.js";

const POLL_MS = 2000;

/** Gradio reloads the page, and so loses the work, after one failed call. Let none fail. */
function retryGradiosCalls() {
  const once = window.fetch;
  window.fetch = async (url, options) => {
    if (!String(url).includes("/gradio_api/run/")) return once(url, options);
    for (;;) {
      try {
        const reply = await once(url, options);
        await reply.clone().blob(); // the line can also drop half-way
        return reply;
      } catch {
        await new Promise((resume) => setTimeout(resume, POLL_MS));
      }
    }
  };
}

export function mount(element) {
  retryGradiosCalls();
  const pill = html("p", { id: "server", role: "status" }, "Looking for the server…");
  const notice = html("p", { id: "notice" });
  const title = html("h1", {}, "SAM 3", html("small", {}, "Name it, box it or click it."));
  element.append(html("header", { class: "sam3" }, title, tabs(), pill, notice));

  async function poll() {
    const status = await call(`status?picture=${current("picture")?.token ?? ""}`)
      .then((reply) => reply.json())
      .catch((error) => ({ ready: false, summary: error.message, notice: "", gone: true }));
    // Only on a change: a screen reader reads a status again whenever it is written.
    if (pill.textContent !== status.summary) pill.textContent = status.summary;
    pill.dataset.ready = status.ready;
    notice.textContent = status.notice;
    publish("status", status);
    setTimeout(poll, POLL_MS);
  }
  poll();
}
