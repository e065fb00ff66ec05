// A heat map with axes, and a read-out of the cell under the pointer or the keyboard's cursor.

import { colour, element, unpack } from "msprobe/shell.js";

const MOST_TICKS = { rows: 8, columns: 8 };
const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

const clamp = (value, size) => Math.max(0, Math.min(size - 1, value));
const percent = (share) => `${100 * share}%`;

export async function drawHeatMaps() {
  const holders = [...document.querySelectorAll("[data-heat]")];
  await Promise.all(holders.map(async (holder) => new HeatMap(holder, await unpack(holder.dataset.heat))));
}

class HeatMap {
  constructor(holder, { rows, columns, cells }) {
    Object.assign(this, { cells, height: rows.labels.length, width: columns.labels.length });
    const figure = holder.closest("figure");
    const ariaLabel = `${figure.querySelector("h3").textContent}. The arrow keys go from cell to cell.`;
    this.output = figure.querySelector("output");
    this.canvas = element("canvas", { width: this.width, height: this.height });
    this.cursor = element("i.cursor");
    Object.assign(this.cursor.style, { width: percent(1 / this.width), height: percent(1 / this.height) });
    const map = element("div.map", { tabIndex: 0, role: "application", ariaLabel }, this.canvas, this.cursor);
    map.style.minHeight = `${Math.min(160, this.height * 24)}px`;
    map.onpointermove = map.onpointerdown = (event) => this.#point(event);
    map.onkeydown = (event) => this.#press(event);
    holder.append(
      element("span.title", {}, rows.title),
      ticks("rows", rows.labels),
      map,
      ticks("columns", columns.labels),
      element("span.title", {}, columns.title),
    );
    addEventListener("themechange", () => this.#draw());
    this.#draw();
    const weights = cells.flat().map((cell) => (cell ? (cell[0] < 0 ? 2 : cell[0]) : -1));
    const worst = weights.indexOf(Math.max(...weights));
    this.#read(Math.floor(worst / this.width), worst % this.width);
  }

  #draw() {
    const pen = this.canvas.getContext("2d");
    const [ground, ink, broken] = ["inset", "bad", "other"].map(colour);
    pen.clearRect(0, 0, this.width, this.height);
    for (const [row, cells] of this.cells.entries()) {
      for (const [column, cell] of cells.entries()) {
        if (!cell) continue;
        Object.assign(pen, { fillStyle: ground, globalAlpha: 1 }).fillRect(column, row, 1, 1);
        const look = { fillStyle: cell[0] < 0 ? broken : ink, globalAlpha: Math.abs(cell[0]) };
        Object.assign(pen, look).fillRect(column, row, 1, 1);
      }
    }
  }

  #read(row, column) {
    [this.row, this.column] = [clamp(row, this.height), clamp(column, this.width)];
    Object.assign(this.cursor.style, { top: percent(this.row / this.height), left: percent(this.column / this.width) });
    this.output.value = this.cells[this.row][this.column]?.[1] ?? "not compared";
  }

  #point({ clientX, clientY }) {
    const { top, left, height, width } = this.canvas.getBoundingClientRect();
    this.#read(
      Math.floor(((clientY - top) / height) * this.height),
      Math.floor(((clientX - left) / width) * this.width),
    );
  }

  #press(event) {
    if (!(event.key in MOVES)) return;
    event.preventDefault();
    this.#read(this.row + MOVES[event.key][0], this.column + MOVES[event.key][1]);
  }
}

/** Evenly spaced labels, each at the middle of its cell. */
function ticks(axis, labels) {
  const every = 2 ** Math.ceil(Math.log2(Math.max(1, labels.length / MOST_TICKS[axis])));
  const shown = labels.flatMap((label, place) => {
    const tick = element("span", {}, label);
    tick.style[axis === "rows" ? "top" : "left"] = percent((place + 0.5) / labels.length);
    return place % every ? [] : [tick];
  });
  const holder = element(`div.ticks.of-${axis}`, {}, shown);
  if (axis === "rows") holder.style.width = `${Math.max(...labels.map((label) => label.length))}ch`;
  return holder;
}
