// A heat map with axes, and a read-out of the cell under the pointer or the keyboard's cursor.

import { colour, element } from "msprobe/shell.js";

export const BROKEN = Infinity; // the shade of a cell with NaN or Inf in one run
const MOST_TICKS = 8;
const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

const clamp = (value, size) => Math.max(0, Math.min(size - 1, value));
const percent = (share) => `${100 * share}%`;
const painters = new WeakMap();

addEventListener("themechange", () => {
  for (const canvas of document.querySelectorAll(".map canvas")) painters.get(canvas)();
});

/**
 * `blocks` is from heat_map.py. `shades` has one for each block: from 0 to 1, or null if it is empty.
 * `rows` and `columns` each have a `title`, and a `label` for an index. `scale` has the texts at its two ends.
 */
export function heatMap({ title, blocks, shades, readOut, rows, columns, scale, ink = "bad" }) {
  const [height, width] = [blocks.rows.length - 1, blocks.columns.length - 1];
  const [canvas, cursor, output] = [element("canvas", { width, height }), element("i.cursor"), element("output")];
  const ariaLabel = `${title}. The arrow keys go from cell to cell.`;
  const map = element("div.map", { tabIndex: 0, role: "application", ariaLabel }, canvas, cursor);
  let [row, column] = [0, 0];

  function read(down, across) {
    [row, column] = [clamp(down, height), clamp(across, width)];
    Object.assign(cursor.style, { top: percent(row / height), left: percent(column / width) });
    output.value = shades[row * width + column] == null ? "not compared" : readOut(row * width + column);
  }

  map.onpointermove = map.onpointerdown = ({ clientX, clientY }) => {
    const box = canvas.getBoundingClientRect();
    read(
      Math.floor(((clientY - box.top) / box.height) * height),
      Math.floor(((clientX - box.left) / box.width) * width),
    );
  };
  map.onkeydown = (event) => {
    if (!(event.key in MOVES)) return;
    event.preventDefault();
    read(row + MOVES[event.key][0], column + MOVES[event.key][1]);
  };
  map.style.minHeight = `${Math.min(160, height * 24)}px`;
  Object.assign(cursor.style, { width: percent(1 / width), height: percent(1 / height) });
  painters.set(canvas, () => paint(canvas, shades, ink));
  paint(canvas, shades, ink);
  const worst = shades.indexOf(Math.max(...shades));
  read(Math.floor(worst / width), worst % width);

  const ramp = element("i.ramp");
  ramp.style.color = `var(--${ink})`;
  const broken = shades.includes(BROKEN) && [element("i.broken"), " NaN or Inf in one run"];
  return [
    element(
      "div.heat",
      {},
      element("span.title", {}, rows.title),
      ticks("rows", blocks.rows, rows.label),
      map,
      ticks("columns", blocks.columns, columns.label),
      element("span.title", {}, columns.title),
    ),
    element("p.axis", {}, output, element("span", {}, `${scale[0]} `, ramp, ` ${scale[1]}`, broken)),
  ];
}

/** A sentence for a caption, if a cell stands for several elements. */
export function reduction({ rows, columns, at }) {
  return at.length < rows.at(-1) * columns.at(-1) && " A cell shows the worst of its block.";
}

/** The shade of a value on a log scale. */
export function logShade(value, low, high) {
  return Math.log(Math.max(value / low, 1)) / Math.log(high / low);
}

function paint(canvas, shades, inkName) {
  const pen = canvas.getContext("2d");
  const [ground, ink, broken] = ["inset", inkName, "other"].map(colour);
  for (const [place, shade] of shades.entries()) {
    if (shade == null) continue;
    const cell = [place % canvas.width, Math.floor(place / canvas.width), 1, 1];
    Object.assign(pen, { fillStyle: ground, globalAlpha: 1 }).fillRect(...cell);
    Object.assign(pen, { fillStyle: shade === BROKEN ? broken : ink, globalAlpha: Math.min(shade, 1) });
    pen.fillRect(...cell);
  }
}

/** Evenly spaced labels, each at the middle of its cell. */
function ticks(axis, edges, label) {
  const labels = edges.slice(0, -1).map((edge) => String(label(edge)));
  const every = 2 ** Math.ceil(Math.log2(Math.max(1, labels.length / MOST_TICKS)));
  const shown = labels.flatMap((text, place) => {
    const tick = element("span", {}, text);
    tick.style[axis === "rows" ? "top" : "left"] = percent((place + 0.5) / labels.length);
    return place % every ? [] : [tick];
  });
  const holder = element(`div.ticks.of-${axis}`, {}, shown);
  if (axis === "rows") holder.style.width = `${Math.max(...labels.map((text) => text.length))}ch`;
  return holder;
}
