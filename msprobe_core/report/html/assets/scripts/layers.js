// The ranking of modules by their own error, which each column's heading sorts.

import { errorText } from "msprobe/grades.js";
import { count, element, unpack } from "msprobe/shell.js";

const MOST_ROWS = 100; // of the order that is chosen; all modules take part in the sorting
const byName = new Intl.Collator("en", { numeric: true }).compare;

/** `linkTo` gives the address of a module. Returns each module's effect. */
export async function rankLayers(linkTo) {
  const panel = document.getElementById("layers");
  if (!panel) return new Map();
  const { layers, formats } = await unpack("layer-rows");
  const headings = [...panel.querySelectorAll("th")];
  const largest = (key) => layers.reduce((most, layer) => Math.max(most, layer[key]), 0);
  const barred = { own_error: largest("own_error"), effect: largest("effect") };
  const hasIsolated = layers.some((layer) => layer.basis === "isolated");

  function cell(layer, key) {
    const value = layer[key];
    if (key === "module") {
      const link = element("a", { href: linkTo(value) }, element("code", {}, value || "the root"));
      link.onpointerdown = link.onfocus = () => Object.assign(link, { href: linkTo(value) });
      return link;
    }
    if (key === "kind") return Object.hasOwn(formats, layer.module) ? `${value}, ${formats[layer.module]}` : value;
    if (value == null) return key === "own_error" && layer.basis === "unpaired" ? "unpaired" : "–";
    if (!(key in barred)) return errorText(value);
    const bar = element("i");
    bar.style.width = `${(100 * value) / (barred[key] || 1)}%`;
    const sign = key === "own_error" && hasIsolated && layer.basis !== "isolated" && "≈ ";
    return element("span.bar", {}, element("span", {}, sign, errorText(value)), element("span", {}, bar));
  }

  function sort(heading) {
    const { key } = heading.dataset;
    const isText = ["module", "kind"].includes(key);
    const isAscending = heading.ariaSort ? heading.ariaSort === "descending" : isText;
    for (const one of headings) one.ariaSort = one !== heading ? null : isAscending ? "ascending" : "descending";
    const order = (a, b) => (isAscending ? 1 : -1) * (isText ? byName(a[key], b[key]) : a[key] - b[key]);
    const sorted = layers.toSorted((a, b) => (a[key] == null) - (b[key] == null) || order(a, b));
    const rows = sorted.slice(0, MOST_ROWS).map((layer) => {
      const cells = headings.map((one) => element("td", {}, cell(layer, one.dataset.key)));
      return element("tr", {}, cells);
    });
    panel.querySelector("tbody").replaceChildren(...rows);
    const total = count(layers.length, "module");
    const tally = layers.length > MOST_ROWS ? `The first ${MOST_ROWS} of ${total}; layers.csv has them all` : total;
    panel.querySelector("output").value = tally;
  }

  for (const heading of headings) heading.firstChild.onclick = () => sort(heading);
  sort(headings.find((heading) => heading.dataset.key === "own_error"));
  return new Map(layers.map((layer) => [layer.module, layer.effect]));
}
