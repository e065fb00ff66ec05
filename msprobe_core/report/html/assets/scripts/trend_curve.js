// The curve of one layer of a monitored run, on every rank. It shares its axis of steps with the strips below it.

import { colour, number } from "msprobe/shell.js";

const [TOP, FOOT] = [14, 30]; // pixels above and below the plot
const MOST_DOTS = 150;

/** NaN and Inf are text, and a step that was not recorded is null. */
export const isNumber = (value) => typeof value === "number";

export class TrendCurve {
  /** Both are called with columns: the one to read out, and the first and last to zoom to. */
  constructor(onRead, onZoom) {
    const canvas = document.getElementById("curve");
    Object.assign(this, { canvas, onRead });
    canvas.onpointerdown = (event) => {
      this.pressed = event.offsetX;
      canvas.setPointerCapture(event.pointerId);
      this.#read(this.#columnAt(event.offsetX));
    };
    canvas.onpointermove = (event) => this.#read(this.#columnAt(event.offsetX));
    canvas.onpointerup = canvas.onpointercancel = ({ type, offsetX }) => {
      const ends = [this.pressed ?? offsetX, offsetX];
      const [first, last] = ends.map((x) => this.#columnAt(x)).sort((a, b) => a - b);
      this.pressed = null;
      if (type === "pointerup" && Math.abs(ends[0] - ends[1]) > 8 && last > first) onZoom(first, last);
      else this.#draw();
    };
    canvas.onkeydown = (event) => this.#press(event);
  }

  /**
   * `own` and `beside` are the series of the chosen rank and of the others, shown from the column `first` to `last`.
   * `marked` are the columns of anomalies. The plot reaches from `left` to `right`, in pixels.
   */
  show(view) {
    this.view = view;
    const values = [view.own, ...view.beside].flatMap((series) => series.slice(view.first, view.last + 1));
    this.scale = verticalScale(values.filter(isNumber));
    this.cursor = null;
    this.#draw();
  }

  #press(event) {
    const { first, last, marked, own } = this.view;
    const page = Math.ceil((last - first) / 10);
    const move = { ArrowLeft: -1, ArrowRight: 1, PageUp: -page, PageDown: page, Home: -Infinity, End: Infinity }[
      event.key
    ];
    if (!move) return;
    event.preventDefault();
    const isFirstKey = this.cursor == null && Number.isFinite(move);
    let column = Math.max(first, Math.min(last, isFirstKey ? (marked[0] ?? first) : this.cursor + move));
    while (own[column] === null && Math.abs(move) === 1 && column > first && column < last) column += move;
    this.#read(column);
  }

  #read(column) {
    this.cursor = column;
    this.onRead(column);
    this.#draw();
  }

  #x(column) {
    const { first, last, left, right } = this.view;
    return left + ((column - first + 0.5) / (last - first + 1)) * (right - left);
  }

  #columnAt(x) {
    const { first, last, left, right } = this.view;
    return Math.max(first, Math.min(last, first + Math.floor(((x - left) / (right - left)) * (last - first + 1))));
  }

  #draw() {
    const { canvas, scale, cursor } = this;
    const { own, beside, marked, first, last, left, right, stepOf, rank } = this.view;
    const [width, height] = [canvas.clientWidth, canvas.clientHeight];
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    if (!own.length) return;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `12px ${colour("sans")}`;
    const tall = height - TOP - FOOT;
    const y = (value) => TOP + tall * (1 - scale.share(value));
    const box = (ink, ...place) => Object.assign(pen, { fillStyle: colour(ink) }).fillRect(...place);
    const label = (ink, textAlign, ...text) =>
      Object.assign(pen, { fillStyle: colour(ink), textAlign }).fillText(...text);
    const band = (ink, column) => box(ink, this.#x(column - 0.5), TOP, Math.max(2, this.#x(1) - this.#x(0)), tall);
    const columns = Array.from({ length: last - first + 1 }, (_, offset) => first + offset);

    for (const column of columns) {
      if (typeof own[column] === "string") band("other-wash", column);
      else if (marked.includes(column)) band("bad-wash", column);
    }
    if (this.pressed != null) box("accent-wash", this.pressed, TOP, this.#x(cursor) - this.pressed, tall);
    for (const tick of scale.ticks) {
      box("line", left, y(tick), right - left, 1);
      label("muted", "right", number(tick, 3), left - 8, y(tick) + 4);
    }
    const least = Math.max(1, (columns.length * 70) / (right - left));
    const every = [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(least))).find((gap) => gap >= least);
    for (
      let column = Math.ceil(first / every) * every;
      column <= last && this.#x(column) < right - 12;
      column += every
    ) {
      label("muted", "center", String(stepOf(column)), this.#x(column), height - 10);
    }
    label("muted", "right", "step", left - 24, height - 10);
    label("accent", "left", `rank ${rank}`, 0, TOP + 22);
    if (beside.length) label("muted", "left", "other ranks", 0, TOP + 40);
    for (const series of [...beside, own]) {
      const ink = colour(series === own ? "accent" : "faint");
      Object.assign(pen, { strokeStyle: ink, fillStyle: ink, lineWidth: series === own ? 1.5 : 1, lineJoin: "round" });
      pen.beginPath();
      const points = columns
        .filter((column) => isNumber(series[column]))
        .map((column) => [this.#x(column), y(series[column])]);
      for (const point of points) pen.lineTo(...point);
      pen.stroke();
      for (const [across, down] of points.length > MOST_DOTS ? [] : points)
        pen.fillRect(across - 1.5, down - 1.5, 3, 3);
    }
    if (cursor != null) box("ink", this.#x(cursor) - 0.5, TOP, 1, tall);
  }
}

/** From values to shares of the height, on a logarithmic scale where they are positive and span decades. */
function verticalScale(values) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const isLogarithmic = low > 0 && high > 50 * low;
  const [forward, back] = isLogarithmic ? [Math.log, Math.exp] : [Number, Number];
  const span = forward(high) - forward(low);
  return {
    isLogarithmic,
    share: (value) => (span ? (forward(value) - forward(low)) / span : 0.5),
    ticks: !values.length ? [] : (span ? [0, 0.5, 1] : [0]).map((share) => back(forward(low) + share * span)),
  };
}
