// Where in a tensor its difference lies: the figures for the data of gallery.py.

import { errorText } from "msprobe/grades.js";
import { BROKEN, heatMap, logShade, reduction } from "msprobe/heat_map.js";
import { count, element, folded, number, unpack } from "msprobe/shell.js";

const LISTED_AT_FIRST = 5;
const PALEST_WRONG = 0.2; // a wrong element shows, however much worse another is
const TOKEN_AXES = { rows: { title: "sequence", label: String }, columns: { title: "position", label: String } };

export async function drawCausePictures() {
  for (const holder of document.querySelectorAll("[data-pictures]")) {
    const { tensor, rows, elements, rows_are_later, lacking } = await unpack(holder.dataset.pictures);
    const rowFigure = () => rowErrors(rows, rows_are_later);
    // Where all rows are alike, their picture says nothing of where, so it is folded.
    const isEven = rows && [0, rows.rows].includes(rows.departures.count);
    const outcome = rows?.departures.count ? "all depart" : "none stands out";
    const figures = [rows && !isEven && rowFigure(), ...(elements ? elementFigures(elements, tensor) : [])];
    holder.replaceWith(
      ...[
        isEven && folded(`The error of each ${unit(rows)} (${outcome})`, rowFigure),
        figures.some(Boolean) && element("div.pictures", {}, figures),
        lacking && element("p.hint.lacking", {}, `There is no picture of the elements: ${lacking}.`),
      ].filter(Boolean),
    );
  }
}

/** Of a tensor that is not blamed. */
export function tensorFigures({ tensor, rows, elements }) {
  const figures = [rows && rowErrors(rows), ...(elements ? elementFigures(elements, tensor) : [])];
  return element("div.pictures", {}, figures);
}

export function logProbFigures(picture) {
  const look = { ...TOKEN_AXES, noun: "token", place: (flat) => token(flat, picture.shape) };
  const caption = "Target minus golden, for the token that follows each position.";
  return element("div.pictures", {}, differences(picture, look, caption), worstElements(picture, look));
}

function indexOf(flat, shape) {
  const stride = (axis) => shape.slice(axis + 1).reduce((product, size) => product * size, 1);
  return shape.map((size, axis) => Math.floor(flat / stride(axis)) % size).join(", ");
}

function token(flat, [, positions]) {
  return `position ${flat % positions} of sequence ${Math.floor(flat / positions)}`;
}

function unit(rows) {
  return rows.are_tokens ? "token" : "row";
}

/** A tensor as a matrix whose columns are the axis `last`. */
function matrixAxes(shape, last) {
  const title = ["", "axis 0"][last] ?? `axes 0–${last - 1}`;
  const rows = { title, label: (row) => indexOf(row, shape.slice(0, last)) };
  return { rows, columns: { title: `axis ${last}`, label: String } };
}

function figure(kind, title, ...content) {
  return element(`figure.${kind}`, {}, element("h3", {}, title), ...content);
}

function rowErrors(rows, isLater) {
  const { shape, blocks, errors, departures } = rows;
  const title = `The error of each ${unit(rows)}`;
  const place = (flat) => (rows.are_tokens ? token(flat, shape) : `row [${indexOf(flat, shape)}]`);
  const worst = Math.max(...errors);
  const palest = departures?.count ? Math.min(departures.threshold, worst) / 2 : 0;
  const shade = (error) => (palest ? logShade(error, palest, worst) : error / worst);
  const map = heatMap({
    ...(rows.are_tokens ? TOKEN_AXES : matrixAxes(shape, shape.length - 1)),
    title,
    blocks,
    shades: errors.map((error, cell) => (blocks.at[cell] < 0 ? null : shade(error))),
    readOut: (cell) => `${place(blocks.at[cell])}: error ${errorText(errors[cell])}`,
    scale: [errorText(palest), errorText(worst)],
    ink: departures ? "bad" : "accent",
  });
  const caption = [
    palest ? "On a log scale, estimated from the row sketches of " : "Estimated from the row sketches of ",
    element("code", {}, rows.tensor),
    isLater ? ", which the blamed tensor goes into." : ".",
    reduction(blocks),
  ];
  const finding = departures && element("p.departure", {}, departure(rows, place));
  return figure("row-errors", title, finding, map, element("figcaption", {}, caption));
}

function departure(rows, place) {
  const [{ count: departing, first }, all] = [rows.departures, count(rows.rows, unit(rows))];
  if (!departing) return `No ${unit(rows)} stands out from the error going in.`;
  if (departing === rows.rows) return `All ${all} depart.`;
  const tally = `. ${departing.toLocaleString("en")} of ${all} ${departing === 1 ? "departs" : "depart"}.`;
  return ["It first departs at ", element("b", {}, place(first)), tally];
}

function elementFigures(picture, tensor) {
  const { shape, last } = picture;
  const look = { ...matrixAxes(shape, last), noun: "element", place: (flat) => `[${indexOf(flat, shape)}]` };
  const caption = [element("code", {}, tensor), `, of shape [${shape.join(", ")}].`];
  return [differences(picture, look, caption), worstElements(picture, look), histogram(picture)];
}

/** The place, both values and the difference of one of some elements, as text. */
function facts({ at, target, golden, difference }, index, look) {
  const values = [target[index], golden[index], difference[index]].map((value) => number(Number(value), 6));
  return [look.place(at[index]), ...values];
}

function differences({ blocks, cells, largest, wrong, limit }, look, caption) {
  const title = `The difference of each ${look.noun}`;
  const shade = (difference, cell) => {
    if (cells.target[cell] === "NaN" && cells.golden[cell] === "NaN") return null;
    if (typeof difference === "string") return BROKEN;
    const size = Math.abs(difference);
    const isWrong = limit && size > Math.max(limit[0] * Math.abs(cells.golden[cell]), limit[1]);
    return isWrong ? PALEST_WRONG + ((1 - PALEST_WRONG) * size) / largest : size / (largest || 1);
  };
  const readOut = (cell) => {
    const [place, target, golden, difference] = facts(cells, cell, look);
    return `${place}: target ${target}, golden ${golden}, difference ${difference}`;
  };
  const [shades, scale] = [cells.difference.map(shade), ["0", errorText(largest)]];
  const map = heatMap({ ...look, title, blocks, shades, readOut, scale, ink: wrong ? "bad" : "accent" });
  return figure("elements", title, map, element("figcaption", {}, caption, reduction(blocks)));
}

function worstElements(picture, look) {
  const { worst, wrong } = picture;
  const title = `The worst ${look.noun}s`;
  const row = (tag, texts) =>
    element(
      "tr",
      {},
      texts.map((text) => element(tag, {}, text)),
    );
  const rows = (most) => worst.at.slice(0, most).map((_, index) => row("td", facts(worst, index, look)));
  const body = element("tbody", {}, rows(LISTED_AT_FIRST));
  const head = element("thead", {}, row("th", ["Index", "Target", "Golden", "Difference"]));
  const list = element("div.list", { tabIndex: 0, role: "group", ariaLabel: title }, element("table", {}, head, body));
  const listed = worst.at.length.toLocaleString("en");
  const button = element(
    "button",
    { type: "button" },
    wrong > worst.at.length ? `List the worst ${listed}` : `List all ${listed}`,
  );
  button.onclick = () => {
    body.replaceChildren(...rows(Infinity));
    button.remove();
    list.focus();
  };
  const tally = picture.limit && element("p.tally", {}, wrongOnes(picture, look.noun));
  return figure("worst", title, tally, list, worst.at.length > LISTED_AT_FIRST && button);
}

function wrongOnes({ wrong, limit: [share, least], shape, counts }, noun) {
  // A token that was not compared is in neither the histogram nor the count.
  const total = noun === "token" ? counts.reduce((sum, bar) => sum + bar) : shape.reduce((all, size) => all * size, 1);
  const margin = least ? `off by more than ${errorText(least)}` : "not equal";
  const relative = share ? `, and by more than ${errorText(share)} of the golden value` : "";
  const amount = wrong ? wrong.toLocaleString("en") : "None";
  return [
    element("b", {}, `${amount} of ${count(total, noun)} ${wrong > 1 ? "are" : "is"} wrong`),
    `: ${margin}${relative}.`,
  ];
}

function histogram({ counts, largest }) {
  const tallest = Math.max(...counts);
  const bars = counts.map((amount) => {
    const bar = element("i", amount ? { title: count(amount, "element") } : {});
    bar.style.height = amount ? `${Math.max(2, (100 * amount) / tallest)}%` : 0;
    return bar;
  });
  const ticks = [`−${errorText(largest)}`, "0", errorText(largest)].map((text) => element("span", {}, text));
  return figure(
    "histogram",
    "How large the differences are",
    element("div.bars", { role: "img", ariaLabel: "Histogram" }, bars),
    element("p.axis", {}, ticks),
    element("figcaption", {}, "Elements, by target minus golden."),
  );
}
