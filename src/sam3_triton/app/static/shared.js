// What the page's parts share. Users' text only ever enters the page as text nodes.

export const address = (route) => new URL(`../${route}`, import.meta.url).href;

const latest = new Map();
const listeners = new Map();

/** Tell the other parts. They mount in any order, so a late listener hears the last value. */
export function publish(topic, value) {
  latest.set(topic, value);
  for (const listener of listeners.get(topic) ?? []) listener(value);
}

export function subscribe(topic, listener) {
  listeners.set(topic, [...(listeners.get(topic) ?? []), listener]);
  if (latest.has(topic)) listener(latest.get(topic));
}

export const current = (topic) => latest.get(topic);

/** Listen to the whole page, but only while this tab is the open one. */
export const listenIn = (tab, type, listener) =>
  document.addEventListener(type, (event) => (current("tab") ?? "image") === tab && listener(event));

function fill(node, { style = {}, ...attributes }, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  for (const [name, value] of Object.entries(style)) node.style.setProperty(name, value);
  node.append(...children);
  return node;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, []);

export const partsOf = (element) =>
  Object.fromEntries([...element.querySelectorAll("[data-part]")].map((p) => [p.dataset.part, p]));

/** Call one of the app's own routes. A failure's message is fit to show. */
export async function call(route, options) {
  let reply;
  try {
    reply = await fetch(address(route), options);
  } catch {
    throw new Error("The app is not answering. Is `sam3 app` still running?");
  }
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => ({}));
  const error = new Error(body.error ?? `The app answered with HTTP ${reply.status}.`);
  throw Object.assign(error, { status: reply.status });
}

export function save(blob, name) {
  const href = URL.createObjectURL(blob);
  html("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export const isTyping = ({ target }) =>
  target.matches("textarea, input[type=text], input[type=number]");

export const choose = (id) => publish("chosen", id === current("chosen") ? null : id);
