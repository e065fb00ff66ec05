// What every page's script shares: its data, elements made without markup, numbers, and the theme.

/** The data that the template embedded under an id. */
export async function unpack(id) {
  const text = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).json();
}

/** An element such as `span.badge.bad`. Strings among the children stay text; null and false are left out. */
export function element(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  node.classList.add(...classes);
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

/** A folded part, whose content is made when it is first opened. */
export function folded(summary, content) {
  const node = element("details.others", {}, element("summary.hint", {}, summary));
  node.addEventListener("toggle", () => node.append(content()), { once: true });
  return node;
}

/** A name cut in the middle. Its end and its layer's number, which tell layers apart, are kept. */
export function shortened(name, letters) {
  if (name.length <= letters) return name;
  const head = Math.max(Math.floor(letters / 4), 5);
  const layer = name.search(/(?<=\.)\d+\./);
  const rest = layer > head && name.length - layer >= letters - head ? `…${name.slice(layer)}` : name;
  return rest.length <= letters ? rest : `${rest.slice(0, head)}…${rest.slice(rest.length - (letters - head - 1))}`;
}

/** A number in at most `digits` significant digits. */
export function number(value, digits = 4) {
  if (value == null) return "–";
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "Inf").replace("-", "−");
  const size = Math.abs(value);
  const isPlain = size === 0 || (size >= 1e-3 && size < 1e5);
  const text = isPlain ? String(Number(value.toPrecision(digits))) : Number(value.toPrecision(digits)).toExponential();
  return text.replace("e+", "e").replaceAll("-", "−");
}

export function count(amount, noun) {
  return `${amount.toLocaleString("en")} ${noun}${amount === 1 ? "" : "s"}`;
}

/** A colour of the stylesheet, such as `bad`, for a canvas. Draw again on the window's `themechange`. */
export function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
}

const THEME = "msprobe-theme";
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
let chosenTheme;

/** A browser may deny a file its storage. The choice then lasts until the page is closed. */
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

function showTheme() {
  const theme = chosenTheme ?? (prefersDark.matches ? "dark" : "light");
  document.documentElement.dataset.theme = theme;
  document.getElementById("theme").textContent = theme === "dark" ? "Light theme" : "Dark theme";
  dispatchEvent(new Event("themechange"));
}

document.getElementById("theme").onclick = () => {
  chosenTheme = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  withStorage((storage) => storage.setItem(THEME, chosenTheme));
  showTheme();
};
prefersDark.addEventListener("change", showTheme);
chosenTheme = withStorage((storage) => storage.getItem(THEME));
showTheme();
