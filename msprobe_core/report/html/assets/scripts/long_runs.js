// The page of two long runs. Its curves are plain SVG.

import { errorText } from "msprobe/grades.js";
import { BROKEN, heatMap, logShade, reduction } from "msprobe/heat_map.js";
import { element, shortened, unpack } from "msprobe/shell.js";

const figure = document.getElementById("by-layer");
if (figure) {
  const { blocks, errors, names, low, high, first, last, stride } = await unpack("errors");
  const width = blocks.columns.at(-1);
  const letters = Math.min(38, Math.floor(innerWidth / 19)); // what fits into --names of long_runs.css
  const shade = (error) => (error == null ? BROKEN : error < 0 ? null : logShade(error, low, high));
  const readOut = (cell) => {
    const step = first + (blocks.at[cell] % width) * stride;
    const when = stride === 1 ? `step ${step}` : `steps ${step}–${Math.min(step + stride - 1, last)}`;
    const error = errors[cell] == null ? "NaN or Inf" : errorText(errors[cell]);
    return `${names[Math.floor(blocks.at[cell] / width)]}, ${when}: ${error}`;
  };
  const map = heatMap({
    title: figure.textContent.trim(),
    blocks,
    shades: errors.map((error, cell) => (blocks.at[cell] < 0 ? null : shade(error))),
    readOut,
    rows: { title: "", label: (row) => shortened(names[row], letters) },
    columns: { title: "step", label: (column) => first + column * stride },
    scale: [errorText(low), errorText(high)],
  });
  figure.append(...map, element("figcaption", {}, "On a log scale.", reduction(blocks)));
}
