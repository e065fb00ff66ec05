// Ties the chart, the tree and the details together, and keeps the address in step with them.

import { address, follow, remember } from "msprobe/address.js";
import { Chart } from "msprobe/chart.js";
import { Details } from "msprobe/details.js";
import { Errors, Magnitudes } from "msprobe/grades.js";
import { rankLayers } from "msprobe/layers.js";
import { Part } from "msprobe/model.js";
import { drawCausePictures, logProbFigures, tensorFigures } from "msprobe/pictures.js";
import { unpack } from "msprobe/shell.js";
import { Tree } from "msprobe/tree.js";

const [explorer, lacking] = ["explorer", "lacking"].map((id) => document.getElementById(id));
const cells = document.querySelectorAll("#grid button");
const firstId = document.querySelector('script[id^="part-"]').id;
const isStacked = matchMedia("(max-width: 960px)"); // as in explorer.css
const [chart, tree, details] = [new Chart(pick), new Tree(pick, narrowed), new Details(pick)];
const causes = await unpack("causes");
let shown = {};
let latest;

function state() {
  const { table } = shown.part;
  const filter = tree.filter === "all" ? "" : tree.filter;
  return { step: table.step, rank: table.rank, call: tree.selected?.key, search: tree.search.value, filter };
}

function select(call) {
  for (const view of call ? [chart, tree, details] : []) view.select(call);
}

/** The reader has chosen a call. `gesture` names keys that may be held down. */
function pick(call, gesture) {
  tree.uncover(call);
  select(call);
  narrowed(gesture);
  if (isStacked.matches && gesture !== "chart") explorer.scrollIntoView({ block: "nearest" });
}

function narrowed(gesture) {
  lacking.hidden = true;
  chart.stress(tree.causeNumber);
  remember(state(), gesture);
}

/** Load a step and rank, with a search and a filter. False if another has been asked for meanwhile. */
async function open(id, search, filter) {
  const request = {};
  latest = request;
  explorer.ariaBusy = true;
  if (shown.id !== id) {
    const gallery = id.replace("part", "pictures");
    const [table, pictures] = await Promise.all([unpack(id), document.getElementById(gallery) && unpack(gallery)]);
    if (latest !== request) return false;
    show(id, new Part(table, causes), pictures ?? { tensors: {} });
  }
  tree.narrowTo(search, filter);
  chart.stress(tree.causeNumber);
  return true;
}

function show(id, part, pictures) {
  shown = { id, part };
  const { step, rank, merged } = part.table;
  const grader = part.golden ? new Errors(part) : new Magnitudes(part);
  chart.show(grader);
  tree.show(part, grader);
  details.show(part, grader, pictures.tensors, step === rankedStep ? effects : new Map());
  fill("output-pictures", pictures.tensors[pictures.output], tensorFigures);
  fill("log-probs", pictures.logProbs, logProbFigures);
  for (const cell of cells) cell.ariaPressed = idOf(cell.dataset) === id;
  for (const place of cells.length ? document.querySelectorAll(".place") : []) {
    place.textContent = `step ${step}, ${merged ? "all ranks" : `rank ${rank}`}`;
  }
}

/** A panel of pictures is hidden where the step has none for it. */
function fill(id, data, figures) {
  const panel = document.getElementById(id);
  if (panel) panel.hidden = !data;
  if (panel && data) panel.lastElementChild.replaceWith(figures(data));
}

function idOf({ step, rank }) {
  return `part-${step}-${rank}`;
}

/** The first cause, the call that was selected before, or the model: the first of those that the search has kept. */
function likeliest(before) {
  const { part } = shown;
  const calls = [part.named(part.causes[0]?.record), before && part.find(before)];
  calls.push(part.roots.find((call) => call.children.length) ?? part.roots[0]);
  return calls.find((call) => call && tree.isMatch(call)) ?? tree.firstMatch ?? calls.find(Boolean);
}

/** An address may leave out the step or the rank. Merged ranks are one part, whichever of them it names. */
async function restore(wanted, isNew) {
  const rank = explorer.dataset.mergedRanks?.split(" ").includes(wanted.rank) ? "0" : wanted.rank;
  const fits = ({ id }) => id.split("-").every((own, place) => own === ([own, wanted.step, rank][place] ?? own));
  const id = [...document.querySelectorAll('script[id^="part-"]')].find(fits)?.id;
  if (!(await open(id ?? firstId, wanted.search, wanted.filter))) return;
  const call = wanted.call && shown.part.find(wanted.call);
  select(call || likeliest());
  const missing = !id ? "step or rank" : wanted.call && !call ? `call, ${wanted.call}` : "";
  Object.assign(lacking, { hidden: !missing, textContent: `This page does not hold the address's ${missing}.` });
  explorer.ariaBusy = false;
  if (isNew && (wanted.call || missing)) (missing ? lacking : explorer).scrollIntoView();
}

async function switchTo(cell) {
  const { call, search, filter } = state();
  if (!(await open(idOf(cell.dataset), search, filter))) return;
  select(likeliest(call));
  narrowed();
  explorer.ariaBusy = false;
}

function linkTo(module) {
  const { step, rank } = shown.part?.table ?? {};
  return address({ step, rank, call: module || "." });
}

const rankedStep = Number(document.getElementById("layers")?.dataset.step);
const [effects] = await Promise.all([rankLayers(linkTo), drawCausePictures()]);
await follow(restore);
for (const cell of cells) cell.onclick = () => switchTo(cell);
// A link to the call that is selected already changes no address.
addEventListener("click", (event) => event.target.closest("a")?.hash === location.hash && explorer.scrollIntoView());
const pressed = document.querySelector("#grid [aria-pressed=true]");
pressed?.offsetParent.scrollTo({ top: pressed.offsetTop - pressed.offsetParent.clientHeight / 2 });
