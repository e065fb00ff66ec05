// Ties the chart, the tree and the details together, and leads to them from the cards and the grid.

import { Chart } from "msprobe/chart.js";
import { Details } from "msprobe/details.js";
import { Errors, Magnitudes } from "msprobe/grades.js";
import { Part } from "msprobe/model.js";
import { unpack } from "msprobe/shell.js";
import { Tree } from "msprobe/tree.js";

const explorer = document.getElementById("explorer");
const cells = document.querySelectorAll("#grid [data-part]");
const [chart, tree, details] = [new Chart(select), new Tree(select), new Details(select)];
const causes = await unpack("causes");
let shown = {};
let latest;

function select(call) {
  for (const view of call ? [chart, tree, details] : []) view.select(call);
}

/** Show a step and rank. Unless a record is named, select its first cause, or the call that was selected before. */
async function open(id, record) {
  latest = id;
  explorer.ariaBusy = true;
  const before = tree.selected?.run.name(tree.selected.record);
  if (shown.id !== id) {
    const table = await unpack(id);
    if (latest !== id) return;
    show(id, new Part(table, causes));
  }
  const { part } = shown;
  select(part.named(record ?? part.causes[0]?.record ?? before) ?? part.roots.find(isModule) ?? part.roots[0]);
  explorer.ariaBusy = false;
}

function isModule(call) {
  return call.children.length > 0;
}

function show(id, part) {
  shown = { id, part };
  const grader = part.golden ? new Errors(part) : new Magnitudes(part);
  chart.show(grader);
  tree.show(part, grader);
  details.show(part, grader);
  for (const cell of cells) cell.ariaPressed = cell.dataset.part === id;
  const ranks = part.table.merged ? "all ranks" : `rank ${part.table.rank}`;
  if (cells.length) document.querySelector(".place").textContent = `step ${part.table.step}, ${ranks}`;
}

for (const link of document.querySelectorAll("[data-part]")) {
  link.addEventListener("click", () => open(link.dataset.part, link.dataset.record));
}
await open(document.querySelector('script[id^="part-"]').id);
const first = document.querySelector("#grid [aria-pressed=true]");
first?.offsetParent.scrollTo({ top: first.offsetTop - first.offsetParent.clientHeight / 2 });
