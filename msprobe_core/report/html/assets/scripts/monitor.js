// Trends of a monitored run: a strip for each layer, and the curve of the chosen one.

import { follow, remember } from "msprobe/address.js";
import { colour, element, number, shortened, unpack } from "msprobe/shell.js";
import { isNumber, TrendCurve } from "msprobe/trend_curve.js";

const RECENT = 5; // a jump is measured from the median of this many values before it
const STRIP_CELLS = 160; // no more than a narrow strip has pixels, so that no spike is lost
const LETTER = 6.7; // pixels, in the font of monitor.css

const { trends, marks } = await unpack("data");
const byId = (id) => document.getElementById(id);
const controls = { search: byId("filter") };
for (const id of ["rank", "table", "op", "order", "from", "to"]) controls[id] = byId(id);
const rows = byId("rows");
const anomalyRows = [...document.querySelectorAll("#anomalies tbody tr")];
const stepOf = (column) => trends.first + column * trends.stride;
const columnOf = (step) => Math.floor((step - trends.first) / trends.stride);
const curve = new TrendCurve(
  (column) => readOut(chosen, column),
  (from, to) => change({ from: stepOf(from), to: stepOf(to) }),
);

/** What the reader has asked for. A choice that the data lacks is kept, and holds again once another choice allows it. */
let wanted;
let chosen;
let [first, last] = [0, 0]; // the columns in view

function seriesOf(rank) {
  return new Map(Object.entries(trends.tables[rank][controls.table.value]?.[controls.op.value] ?? {}));
}

function markedColumns(name) {
  const here = (mark) => mark.table === controls.table.value && String(mark.rank) === controls.rank.value;
  return marks.filter((mark) => mark.name === name && here(mark)).map((mark) => columnOf(mark.step));
}

/** Fill a list with options, and select the first of `wishes` that it has. */
function offer(select, options, ...wishes) {
  select.replaceChildren(...options.map((option) => new Option(option, option)));
  select.value = wishes.map(String).find((wish) => options.includes(wish)) ?? options[0];
}

function showControls() {
  offer(controls.rank, Object.keys(trends.tables), wanted.rank);
  const tables = trends.tables[controls.rank.value];
  offer(controls.table, Object.keys(tables), wanted.table, "grad_reduced");
  offer(controls.op, Object.keys(tables[controls.table.value]), wanted.op, "norm");
  controls.order.value = wanted.order === "jump" ? "jump" : "";
  controls.search.value = wanted.search ?? "";
  const within = (step) => columnOf(Math.max(trends.first, Math.min(trends.last, step)));
  const bound = (text, otherwise) => (Number.isNaN(Number.parseFloat(text)) ? otherwise : Number.parseFloat(text));
  [first, last] = [bound(wanted.from, trends.first), bound(wanted.to, trends.last)].map(within).sort((a, b) => a - b);
  [controls.from.value, controls.to.value] = [stepOf(first), Math.min(stepOf(last + 1) - 1, trends.last)];
  byId("unzoom").hidden = last - first === columnOf(trends.last);
  for (const [index, row] of anomalyRows.entries()) row.classList.toggle("chosen", index === Number(wanted.anomaly));
}

function show() {
  showControls();
  const search = controls.search.value.toLowerCase();
  const listed = [...seriesOf(controls.rank.value)]
    .filter(([name]) => name.toLowerCase().includes(search))
    .map(([name, series]) => ({ name, series, jump: controls.order.value ? largestJump(series) : null }));
  if (controls.order.value) listed.sort((a, b) => b.jump.size - a.jump.size || a.jump.column - b.jump.column);
  const palette = Object.fromEntries(["accent", "bad", "other"].map((name) => [name, colour(name)]));
  const room = byId("caption").firstElementChild.offsetWidth;
  rows.replaceChildren(...listed.map((layer) => strip(layer, palette, room)));
  choose(nearest(listed, wanted.name));
  const row = rows.querySelector(".chosen");
  if (row) rows.scrollTop = row.offsetTop - rows.clientHeight / 2;
}

/** The name itself, or else the first that begins most like it: a module's output stands in for its weight. */
function nearest(listed, wish = "") {
  const parts = wish.split(".");
  const shared = ({ name }) => [...name.split("."), null].findIndex((part, place) => part !== parts[place]);
  const most = listed.reduce((best, layer) => Math.max(best, shared(layer)), 0);
  return (listed.find(({ name }) => name === wish) ?? listed.find((layer) => shared(layer) === most))?.name;
}

/** The largest factor, up or down, between a value in view and those before it. NaN and Inf outrank all. */
function largestJump(series) {
  let largest = { size: 1, column: Infinity, text: "" };
  const recent = [];
  for (const [column, value] of series.slice(0, last + 1).entries()) {
    if (typeof value === "string" && column >= first) return { size: Infinity, column, text: "NaN, Inf" };
    if (!isNumber(value)) continue;
    const factor = Math.abs(value) / median(recent);
    const size = Math.min(Math.max(factor, 1 / factor), Number.MAX_VALUE);
    if (column >= first && size > largest.size) {
      const text = size === Number.MAX_VALUE ? (value ? "from 0" : "to 0") : (factor > 1 ? "×" : "÷") + number(size, 2);
      largest = { size, column, text };
    }
    if (recent.push(Math.abs(value)) > RECENT) recent.shift();
  }
  return largest;
}

function median(values) {
  return values.toSorted((a, b) => a - b)[(values.length - 1) >> 1];
}

function strip({ name, series, jump }, palette, room) {
  const shown = series.slice(first, last + 1);
  const canvas = element("canvas", { width: Math.min(shown.length, STRIP_CELLS), height: 1 });
  const usual = median(series.filter(isNumber).map(Math.abs));
  const cells = Array(canvas.width).fill(0); // decades above the usual size, or NaN
  for (const [offset, value] of shown.entries()) {
    if (value === null || Math.abs(value) === usual) continue;
    const cell = Math.floor((offset * canvas.width) / shown.length);
    const decades = isNumber(value) ? Math.log10(Math.abs(value) / usual) : Number.NaN;
    if (Number.isNaN(decades) || Math.abs(decades) > Math.abs(cells[cell])) cells[cell] = decades;
  }
  const pen = canvas.getContext("2d");
  for (const [cell, decades] of cells.entries()) {
    pen.globalAlpha = Number.isNaN(decades) ? 1 : Math.min(1, Math.abs(decades));
    pen.fillStyle = palette[Number.isNaN(decades) ? "other" : decades > 0 ? "bad" : "accent"];
    pen.fillRect(cell, 0, 1, 1);
  }
  canvas.onpointermove = ({ offsetX }) => {
    readOut(name, Math.min(last, first + Math.floor((Math.max(0, offsetX) / canvas.clientWidth) * shown.length)));
  };
  const letters = Math.floor((room - 12) / LETTER) - (jump ? jump.text.length + 1 : 0);
  const label = element("span", {}, element("span", {}, shortened(name, letters)), jump && element("b", {}, jump.text));
  const properties = { type: "button", title: name, ariaLabel: name, onclick: () => pick(name) };
  return element(markedColumns(name).length ? "button.row.marked" : "button.row", properties, label, canvas);
}

function choose(name) {
  chosen = name;
  for (const row of rows.children) {
    row.classList.toggle("chosen", row.title === name);
    row.tabIndex = row.title === name ? 0 : -1;
  }
  const { rank, table, op } = controls;
  const others = Object.keys(trends.tables).filter((other) => other !== rank.value);
  curve.show({
    own: seriesOf(rank.value).get(name) ?? [],
    beside: others.map((other) => seriesOf(other).get(name)).filter(Boolean),
    marked: markedColumns(name),
    left: byId("caption").firstElementChild.offsetWidth,
    right: rows.clientWidth,
    ...{ first, last, stepOf, rank: rank.value },
  });
  byId("chosen").textContent = name ?? "No name matches the filter.";
  const kind = curve.scale.isLogarithmic ? "log" : "linear";
  byId("scale").textContent = name == null ? "" : `${op.value} of ${table.value}, on a ${kind} scale`;
  byId("readout").value = "";
}

function readOut(name, column) {
  const value = seriesOf(controls.rank.value).get(name)?.[column];
  const [step, end] = [stepOf(column), Math.min(stepOf(column + 1) - 1, trends.last)];
  const text = value == null ? "not recorded" : isNumber(value) ? number(value) : value;
  byId("readout").value =
    `${name === chosen ? "" : `${name}, `}${end > step ? `steps ${step}–${end}` : `step ${step}`}: ${text}`;
}

function change(choices, gesture) {
  wanted = { ...wanted, name: wanted.name ?? chosen, ...choices };
  show();
  remember(wanted, gesture);
}

function pick(name, gesture) {
  wanted.name = name;
  choose(name);
  remember(wanted, gesture);
  byId("trend").scrollIntoView({ block: "nearest" });
}

function choicesOf(anomaly) {
  const { rank, table, name } = marks[anomaly] ?? {};
  return marks[anomaly] ? { anomaly, rank, table, name } : {};
}

function showAnomaly(index) {
  const column = columnOf(marks[index].step);
  change({ ...choicesOf(index), search: "", ...(column < first || column > last ? { from: "", to: "" } : {}) });
  readOut(chosen, column);
  byId("trend").scrollIntoView({ block: "nearest" });
}

for (const [index, row] of anomalyRows.entries()) {
  row.onclick = () => showAnomaly(index);
  row.onkeydown = (event) => event.key === "Enter" && showAnomaly(index);
}
for (const [key, control] of Object.entries(controls)) {
  const event = control.type === "number" ? "change" : "input";
  control.addEventListener(event, () => change({ [key]: control.value }, key === "search" && "search"));
}
controls.order.addEventListener("input", () => rows.scrollTo({ top: 0 }));
rows.onkeydown = (event) => {
  const next = { ArrowUp: event.target.previousSibling, ArrowDown: event.target.nextSibling }[event.key];
  if (!next) return;
  event.preventDefault();
  next.focus();
  pick(next.title, "rows");
};
byId("unzoom").onclick = () => change({ from: "", to: "" });
// What the address leaves out is as for its anomaly, or else the first.
follow((address) => {
  wanted = { ...choicesOf(Number(address.anomaly ?? 0)), ...address };
  show();
});
for (const event of ["resize", "themechange"]) addEventListener(event, show);
