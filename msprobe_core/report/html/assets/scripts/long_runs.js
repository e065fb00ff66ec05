// The page of two long runs. Its curves are plain SVG.

import { drawHeatMaps } from "msprobe/heat_map.js";

await drawHeatMaps();
