// Sending clips to the app, and what the tab's parts share.
import { address, call, current, html } from "../shared.js";

export const json = (body) => ({
  method: "PUT",
  headers: { "Content-Type": "application/json" },
  body: JSON.stringify(body),
});

/** Stops its run, and deletes its files. */
export const release = (clip) =>
  clip && call(`clips/${clip.token}`, { method: "DELETE", keepalive: true }).catch(() => {});

/** Not by `fetch`, which cannot tell how much has been sent. */
export function upload(file, signal, progress) {
  return new Promise((resolve, reject) => {
    const fail = (message) => reject(new Error(message));
    const limit = current("status")?.max_video_bytes ?? Infinity;
    if (file.size > limit) {
      const [size, most] = [file.size, limit].map((bytes) => bytes.toLocaleString("en"));
      return fail(`${file.name}: the video has ${size} bytes; the limit is ${most}`);
    }
    const request = new XMLHttpRequest();
    request.open("PUT", address(`clips?name=${encodeURIComponent(file.name)}`));
    request.responseType = "json";
    request.upload.onprogress = ({ loaded, total }) => progress(loaded / (total || 1));
    request.onload = () => {
      if (request.status === 200) resolve(request.response);
      else fail(request.response?.error ?? `The app answered with HTTP ${request.status}.`);
    };
    request.onerror = request.onabort = () => fail(`${file.name} could not be sent to the app.`);
    signal.onabort = () => request.abort();
    request.send(file);
  });
}

/** Only on a change: a screen reader reads a status again whenever it is written. */
export function notes(holder, messages) {
  if (holder.textContent === messages.map(({ text }) => text).join("")) return;
  holder.replaceChildren(...messages.map(({ kind, text }) => html("p", { class: kind }, text)));
}
