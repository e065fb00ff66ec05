// Trends of a monitored run: a strip for each layer, and the curve of the chosen one on every rank.

import { follow, remember } from "msprobe/address.js";
import { colour, element, number, unpack } from "msprobe/shell.js";

const { trends, marks } = await unpack("data");
const [tableChoice, opChoice, rankChoice, filter, curve, rows] = ["table", "op", "rank", "filter", "curve", "rows"].map(
  (id) => document.getElementById(id),
);
const anomalyRows = [...document.querySelectorAll("#anomalies tbody tr")];
const columns = Math.floor((trends.last - trends.first) / trends.stride) + 1;
const isNumber = (value) => typeof value === "number"; // NaN and Inf are text, and a step not recorded is null
let chosen = null;
let anomaly = 0;

function seriesOf(rank) {
  return new Map(Object.entries(trends.tables[rank][tableChoice.value]?.[opChoice.value] ?? {}));
}

function marksOf(name) {
  const here = (mark) => mark.table === tableChoice.value && String(mark.rank) === rankChoice.value;
  return marks.filter((mark) => mark.name === name && here(mark));
}

/** Fill a list with options, and select the first of `wishes` that it has. */
function offer(select, options, ...wishes) {
  select.replaceChildren(...options.map((option) => new Option(option, option)));
  select.value = wishes.map(String).find((wish) => options.includes(wish)) ?? options[0];
}

function show({ rank = rankChoice.value, table = tableChoice.value, op = opChoice.value, name = chosen } = {}) {
  offer(rankChoice, Object.keys(trends.tables), rank);
  const tables = trends.tables[rankChoice.value];
  offer(tableChoice, Object.keys(tables), table, "grad_reduced");
  offer(opChoice, Object.keys(tables[tableChoice.value]), op, "norm");
  const wanted = filter.value.toLowerCase();
  const listed = [...seriesOf(rankChoice.value)].filter(([label]) => label.toLowerCase().includes(wanted));
  rows.replaceChildren(...listed.map(([label, series]) => strip(label, series)));
  choose(listed.some(([label]) => label === name) ? name : listed[0]?.[0]);
  const row = rows.querySelector(".chosen");
  if (row) rows.scrollTop = row.offsetTop - rows.clientHeight / 2;
}

function choose(name) {
  chosen = name;
  for (const row of rows.children) row.classList.toggle("chosen", row.title === name);
  document.getElementById("chosen").textContent = name ?? "No name matches the filter.";
  document.getElementById("readout").textContent = "";
  drawCurve();
}

function strip(name, series) {
  const canvas = element("canvas", { width: columns, height: 1 });
  const pen = canvas.getContext("2d");
  const sizes = series
    .filter(isNumber)
    .map(Math.abs)
    .sort((a, b) => a - b);
  const usual = sizes[(sizes.length - 1) >> 1];
  series.forEach((value, column) => {
    if (value === null || Math.abs(value) === usual) return;
    const decades = Math.log10(Math.abs(value) / usual);
    pen.globalAlpha = isNumber(value) ? Math.min(1, Math.abs(decades)) : 1;
    pen.fillStyle = palette[!isNumber(value) ? "other" : decades > 0 ? "bad" : "accent"];
    pen.fillRect(column, 0, 1, 1);
  });
  canvas.onpointermove = (event) => readOut(name, series, event.offsetX / canvas.clientWidth);
  const onclick = () => {
    choose(name);
    keep();
  };
  const properties = { type: "button", title: name, onclick };
  return element(
    marksOf(name).length ? "button.row.marked" : "button.row",
    properties,
    element("span", {}, name),
    canvas,
  );
}

function readOut(name, series, share) {
  const column = Math.max(0, Math.min(columns - 1, Math.floor(share * columns)));
  const step = trends.first + column * trends.stride;
  const when = trends.stride > 1 ? `steps ${step}–${Math.min(step + trends.stride - 1, trends.last)}` : `step ${step}`;
  const value = typeof series[column] === "string" ? series[column] : number(series[column]);
  document.getElementById("readout").textContent = `${name === chosen ? "" : `${name}, `}${when}: ${value}`;
}

/** From values to heights, on a logarithmic scale where they are positive and span decades. */
function verticalScale(values, top, bottom) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const [forward, back] = low > 0 && high > 50 * low ? [Math.log, Math.exp] : [Number, Number];
  const span = forward(high) - forward(low);
  return {
    y: (value) => bottom - (span ? (forward(value) - forward(low)) / span : 0.5) * (bottom - top),
    ticks: !values.length ? [] : (span ? [0, 0.5, 1] : [0]).map((share) => back(forward(low) + share * span)),
  };
}

function drawCurve() {
  const [width, height] = [curve.clientWidth, curve.clientHeight];
  Object.assign(curve, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const own = seriesOf(rankChoice.value).get(chosen);
  if (!own) return;
  const pen = curve.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const others = Object.keys(trends.tables).filter((rank) => rank !== rankChoice.value);
  const beside = others.map((rank) => seriesOf(rank).get(chosen)).filter(Boolean);
  const [left, right, top, bottom] = [rows.querySelector("span").offsetWidth, rows.clientWidth, 14, height - 30];
  const x = (column) => left + ((column + 0.5) / columns) * (right - left);
  const { y, ticks } = verticalScale([own, ...beside].flat().filter(isNumber), top, bottom);
  const box = (ink, ...place) => Object.assign(pen, { fillStyle: palette[ink] }).fillRect(...place);
  const label = (ink, textAlign, ...text) =>
    Object.assign(pen, { fillStyle: palette[ink], textAlign }).fillText(...text);

  pen.font = `12px ${colour("sans")}`;
  const band = (ink, column) => box(ink, x(column - 0.5), top, x(1) - x(0), bottom - top);
  for (const mark of marksOf(chosen)) band("bad-wash", Math.floor((mark.step - trends.first) / trends.stride));
  for (const [column, value] of own.entries()) if (typeof value === "string") band("other-wash", column);
  for (const tick of ticks) {
    box("line", left, y(tick), right - left, 1);
    label("muted", "right", number(tick, 3), left - 8, y(tick) + 4);
  }
  const every = Math.ceil((columns * 90) / (right - left));
  for (let column = 0; column < columns; column += every) {
    label("muted", "center", String(trends.first + column * trends.stride), x(column), height - 10);
  }
  label("muted", "right", "step", left - 8, height - 10);
  label("accent", "left", `rank ${rankChoice.value}`, 0, top + 10);
  if (beside.length) label("muted", "left", "other ranks", 0, top + 28);
  for (const series of [...beside, own]) {
    const ink = series === own ? "accent" : "faint";
    Object.assign(pen, { strokeStyle: palette[ink], lineWidth: series === own ? 2 : 1 }).beginPath();
    series.forEach((value, column) => {
      if (!isNumber(value)) return;
      pen.lineTo(x(column), y(value));
      box(ink, x(column) - 1.5, y(value) - 1.5, 3, 3);
    });
    pen.stroke();
  }
  curve.onpointermove = (event) => readOut(chosen, own, (event.offsetX - left) / (right - left));
}

function readPalette() {
  const names = ["accent", "bad", "bad-wash", "other", "other-wash", "line", "muted", "faint"];
  return Object.fromEntries(names.map((name) => [name, colour(name)]));
}

function markAnomaly(index) {
  anomaly = index;
  for (const [at, row] of anomalyRows.entries()) row.classList.toggle("chosen", at === index);
}

function showAnomaly(index) {
  markAnomaly(index);
  filter.value = "";
  show(marks[index]);
  keep();
}

function keep(gesture) {
  const choices = { rank: rankChoice.value, table: tableChoice.value, op: opChoice.value };
  remember({ ...choices, name: chosen, search: filter.value, anomaly: marks.length ? anomaly : null }, gesture);
}

/** What the address leaves out is as for its anomaly, or else the first. */
function restore(wanted) {
  markAnomaly(Number(wanted.anomaly ?? 0));
  filter.value = wanted.search ?? "";
  show({ rank: "", table: "", op: "", name: "", ...marks[anomaly], ...wanted });
}

let palette = readPalette();
anomalyRows.forEach((row, index) => {
  row.onclick = () => showAnomaly(index);
  row.onkeydown = (event) => event.key === "Enter" && showAnomaly(index);
});
for (const control of [tableChoice, opChoice, rankChoice, filter]) {
  control.oninput = () => {
    show();
    keep(control === filter && "search");
  };
}
addEventListener("resize", drawCurve);
addEventListener("themechange", () => {
  palette = readPalette();
  show();
});
follow(restore);
