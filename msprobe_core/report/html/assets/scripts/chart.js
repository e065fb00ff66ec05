// Points along the run on a logarithmic scale. It is a canvas, since a step may have 100,000 of them.

import { mark, meaningOf } from "msprobe/grades.js";
import { colour, count, element } from "msprobe/shell.js";

const MARGIN = { left: 58, right: 10, top: 26, bottom: 6 };
const RAIL = 32; // the height of the rows for 0 and for NaN, which a logarithm cannot place
const REACH = 24; // how near the pointer must come to a point, in pixels
const MOST_LABELS = 4;
const OPTIMIZER_SHARE = 1 / 8; // of the other points, while its ops are folded
const FADED = 0.15;
const INKS = { warn: "warn-mark", muted: "faint" }; // shapes may be lighter than text

const SHAPES = {
  "●": (pen, x, y, r) => pen.arc(x, y, r, 0, 2 * Math.PI),
  "=": (pen, x, y, r) => pen.rect(x - r, y - 0.75, 2 * r, 1.5),
  "□": (pen, x, y, r) => pen.rect(x - r, y - r, 2 * r, 2 * r),
  "▲": (pen, x, y, r) => trace(pen, x, y, 1.25 * r, [0, -1, 1, 0.8, -1, 0.8]),
  "◆": (pen, x, y) => trace(pen, x, y, 7, [0, -1, 1, 0, 0, 1, -1, 0]),
  "◇": (pen, x, y, r) => trace(pen, x, y, 1.4 * r, [0, -1, 1, 0, 0, 1, -1, 0]),
  "✕": (pen, x, y, r) => trace(pen, x, y, 1.2 * r, [-1, -1, 1, 1, 0, 0, 1, -1, -1, 1, 0, 0]),
};

function trace(pen, x, y, size, corners) {
  for (let i = 0; i < corners.length; i += 2) pen.lineTo(x + size * corners[i], y + size * corners[i + 1]);
}

/** Of each stretch of the optimizer's points, only the worst is kept. So is every cause. */
function foldOptimizer(points) {
  const inner = points.filter((point) => point.phase === "optimizer");
  const stretch = Math.ceil(inner.length / Math.max(4, OPTIMIZER_SHARE * (points.length - inner.length)));
  if (stretch < 2) return points;
  const worse = (a, b) => ((b.grade.weight - a.grade.weight || b.value - a.value) > 0 ? b : a);
  const kept = new Set(inner.filter((point) => point.grade.sign === "◆"));
  for (let start = 0; start < inner.length; start += stretch)
    kept.add(inner.slice(start, start + stretch).reduce(worse));
  return points.filter((point) => point.phase !== "optimizer" || kept.has(point));
}

export class Chart {
  points = [];

  constructor(onSelect) {
    this.canvas = document.querySelector("#chart canvas");
    this.pen = this.canvas.getContext("2d");
    this.tooltip = document.getElementById("tooltip");
    this.unzoom = document.getElementById("unzoom");
    this.fold = document.getElementById("fold");
    this.onSelect = onSelect;
    this.fold.onclick = () => {
      this.isUnfolded = !this.isUnfolded;
      this.#lay();
    };
    this.unzoom.onclick = () => this.#zoom(0, this.points.length);
    this.canvas.onpointerdown = (event) => this.#press(event);
    this.canvas.onpointermove = (event) => this.#move(event);
    this.canvas.onpointerup = (event) => this.#release(event);
    this.canvas.onpointerleave = this.canvas.onpointercancel = this.canvas.onblur = () => this.#rest();
    this.canvas.onkeydown = (event) => this.#step(event);
    addEventListener("themechange", () => this.#draw());
    new ResizeObserver(() => this.#draw()).observe(this.canvas);
  }

  show(grader) {
    this.grader = grader;
    this.points = this.allPoints = grader.points();
    this.foldedPoints = foldOptimizer(this.allPoints);
    this.grades = [...new Set(this.points.map((point) => point.grade))].sort((a, b) => a.weight - b.weight);
    let [low, high] = grader.band ? [grader.band / 10, grader.band] : [Infinity, 0];
    for (const { value } of this.points) {
      if (value > 0 && value < Infinity) [low, high] = [Math.min(low, value), Math.max(high, value)];
    }
    // An error far below rounding must not flatten everything else.
    const decade = (value) => Math.log10(Math.max(value, grader.band / 1000));
    [this.low, this.high] = high ? [Math.floor(decade(low)), Math.ceil(decade(high) + 0.7)] : [-1, 1];
    this.hasNonfinite = this.points.some((point) => point.value === Infinity);
    const legend = this.grades.map((grade) => element("span", {}, mark(grade), " ", grade.meaning)).reverse();
    document.getElementById("legend").replaceChildren(...(legend.length ? legend : [grader.nothing]));
    for (const part of document.querySelectorAll("#chart, #overview .hint")) part.hidden = !legend.length;
    this.#lay();
  }

  #lay() {
    const { allPoints, foldedPoints, fold } = this;
    this.points = this.isUnfolded ? allPoints : foldedPoints;
    this.current = -1;
    fold.hidden = allPoints.length === foldedPoints.length;
    const hidden = count(allPoints.length - foldedPoints.length, "more point");
    fold.textContent = this.isUnfolded ? "Fold the optimizer" : `Unfold the optimizer (${hidden})`;
    this.#zoom(0, this.points.length);
  }

  select(call) {
    this.selected = call;
    this.#draw();
  }

  /** Fade the points that do not follow from the cause of this number; none if it is null. */
  stress(number) {
    if (number === (this.stressed ?? null)) return;
    this.stressed = number;
    this.#draw();
  }

  #isFaded({ grade, sources, call }) {
    const causes = grade === this.grader.blame ? call.causes : sources;
    return Boolean(this.stressed) && !causes?.some((cause) => cause.number === this.stressed);
  }

  #zoom(start, end) {
    [this.start, this.end] = [start, end];
    this.unzoom.hidden = end - start === this.points.length;
    this.#draw();
  }

  #x(place) {
    const span = this.width - MARGIN.left - MARGIN.right;
    return MARGIN.left + ((place - this.start + 0.5) / (this.end - this.start)) * span;
  }

  #y(value) {
    if (value === Infinity) return MARGIN.top + 10;
    const [top, bottom] = [MARGIN.top + (this.hasNonfinite ? RAIL + 4 : 0), this.height - MARGIN.bottom - RAIL];
    if (!value) return bottom + 0.8 * RAIL;
    const share = (Math.log10(value) - this.low) / (this.high - this.low);
    return bottom - Math.max(0, Math.min(1, share)) * (bottom - top);
  }

  #draw() {
    const { canvas, pen } = this;
    if (!this.points.length) return;
    [this.width, this.height] = [canvas.clientWidth, canvas.clientHeight];
    [canvas.width, canvas.height] = [this.width * devicePixelRatio, this.height * devicePixelRatio];
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `12px ${getComputedStyle(canvas).fontFamily}`;
    pen.textBaseline = "middle";
    this.#drawScale();
    this.#drawPhases();
    if (this.grader.band) this.#labelBand();
    for (const grade of this.grades) this.#drawPoints(grade);
    this.#drawCauses();
    this.#drawSelection();
  }

  #box(name, x, y, width, height) {
    this.pen.fillStyle = colour(name);
    this.pen.fillRect(x, y, width, height);
  }

  #text(name, text, x, y, align = "left") {
    const { pen } = this;
    Object.assign(pen, { fillStyle: colour(name), textAlign: align });
    pen.fillText(text, x, y);
  }

  #drawScale() {
    const [left, span] = [MARGIN.left, this.width - MARGIN.left - MARGIN.right];
    const { band } = this.grader;
    if (band) this.#box("good-wash", left, this.#y(band), span, this.height - MARGIN.bottom - this.#y(band) + 3);
    const stride = Math.ceil((this.high - this.low) / 7);
    for (let power = Math.ceil(this.low / stride) * stride; power <= this.high; power += stride) {
      const y = Math.round(this.#y(10 ** power));
      this.#box("line", left, y, span, 1);
      this.#text("muted", Math.abs(power) > 2 ? `1e${power}`.replace("-", "−") : 10 ** power, left - 8, y, "right");
    }
    this.#text("muted", "0", left - 8, this.#y(0), "right");
    if (this.hasNonfinite) this.#text("muted", "NaN, Inf", left - 8, this.#y(Infinity), "right");
  }

  #labelBand() {
    const [text, right, y] = ["rounding explains this much", this.width - MARGIN.right - 8, this.#y(0) - 13];
    const { width } = this.pen.measureText(text);
    this.#box("good-wash", right - width, y - 6, width, 12);
    this.#text("good", text, right, y, "right");
  }

  #drawPhases() {
    const names = { forward: "Forward →", backward: "Backward →", optimizer: "Optimizer" };
    for (let first = this.start, next = first; first < this.end; first = next) {
      const { phase } = this.points[first];
      while (next < this.end && this.points[next].phase === phase) next++;
      const [left, right] = [this.#x(first - 0.5), this.#x(next - 0.5)];
      if (right - left < (phase === "optimizer" ? 12 : 80)) continue;
      if (first > this.start) this.#box("faint", Math.round(left), 2, 1, this.height - MARGIN.bottom);
      if (right - left < 72) continue;
      const isOutside = ({ call }) => !call.run.module(call.record);
      const isAftermath = phase === "forward" && first > 0 && this.points.slice(first, next).every(isOutside);
      this.#text("muted", isAftermath ? "Afterwards →" : names[phase], left + (first > this.start ? 8 : 0), 10);
    }
  }

  #drawPoints(grade) {
    const { pen } = this;
    const radius = Math.max(1.4, Math.min(3.2, 40 / Math.sqrt(this.end - this.start)));
    const covered = new Set();
    pen.fillStyle = pen.strokeStyle = colour(INKS[grade.colour] ?? grade.colour);
    for (let place = this.start; place < this.end; place++) {
      if (this.points[place].grade !== grade) continue;
      const [x, y] = [this.#x(place), this.#y(this.points[place].value)];
      const isFaded = this.#isFaded(this.points[place]);
      const spot = (x >> 1) * 4096 + (y >> 1) + (isFaded ? 2048 : 0);
      if (covered.has(spot)) continue;
      covered.add(spot);
      pen.globalAlpha = isFaded ? FADED : 1;
      pen.beginPath();
      SHAPES[grade.sign](pen, x, y, radius);
      pen.closePath();
      if ("□◇✕".includes(grade.sign)) pen.stroke();
      else pen.fill();
    }
    pen.globalAlpha = 1;
  }

  /** A stem from the error going in to the error coming out, and the name where there is room. */
  #drawCauses() {
    const { pen } = this;
    const taken = [];
    for (let place = this.start; place < this.end && taken.length < MOST_LABELS; place++) {
      const { grade, value, from, call } = this.points[place];
      if (grade !== this.grader.blame) continue;
      const [x, y] = [this.#x(place), this.#y(value)];
      if (from < value) this.#box("bad", x - 0.75, y, 1.5, this.#y(from) - y);
      const number = this.grader.part.hasSeveralReasons ? `${call.causes[0].number}. ` : "";
      const text = number + (call.run.module(call.record) || call.title);
      const width = pen.measureText(text).width + 10;
      const above = y > MARGIN.top + 28 ? [x - width / 2, x].map((left) => [left, y - 30]) : [];
      const spots = [...above, x - width - 12 > MARGIN.left && [x - width - 12, y - 9], [x + 12, y - 9]];
      const isFree = ([left, top]) =>
        !taken.some((box) => Math.abs(box.top - top) < 20 && left < box.right && left + width > box.left);
      const inside = ([left, top]) => [Math.max(MARGIN.left, Math.min(left, this.width - width)), top];
      const [left, top] = spots.filter(Boolean).map(inside).find(isFree) ?? [];
      if (left == null) continue;
      taken.push({ top, left, right: left + width });
      this.#box("bad-wash", left, top, width, 18);
      this.#text("bad", text, left + 5, top + 10);
    }
  }

  /** A ring in each phase: around the point that was picked, or else the selected call's highest. */
  #drawSelection() {
    const { pen, points } = this;
    const ringed = {};
    for (let place = this.start; place < this.end; place++) {
      const { call, phase, value } = points[place];
      const isPicked = ringed[phase] === this.current;
      if (call !== this.selected || isPicked) continue;
      if (place === this.current || !(value < points[ringed[phase]]?.value)) ringed[phase] = place;
    }
    Object.assign(pen, { strokeStyle: colour("accent"), lineWidth: 1.5 });
    for (const place of Object.values(ringed)) {
      pen.beginPath();
      pen.arc(this.#x(place), this.#y(this.points[place].value), 9, 0, 2 * Math.PI);
      pen.stroke();
    }
  }

  /** The place of the point nearest to the pointer, or -1. A cause is larger, and easier to hit. */
  #nearest({ offsetX, offsetY }) {
    let [best, least] = [-1, REACH];
    for (let place = this.#placeAt(offsetX - REACH); place < this.#placeAt(offsetX + REACH); place++) {
      const { value, grade } = this.points[place];
      const distance = Math.hypot(this.#x(place) - offsetX, this.#y(value) - offsetY);
      const weighed = grade === this.grader.blame && distance < 7 ? distance - 7 : distance;
      if (weighed < least) [best, least] = [place, weighed];
    }
    return best;
  }

  #placeAt(x) {
    const share = (x - MARGIN.left) / (this.width - MARGIN.left - MARGIN.right);
    return this.start + Math.round(Math.max(0, Math.min(1, share)) * (this.end - this.start));
  }

  #describe(place) {
    const { tooltip } = this;
    tooltip.hidden = place < 0;
    if (place < 0) return;
    const { call, grade, text, phase, value } = this.points[place];
    tooltip.replaceChildren(
      element("p", {}, element("b", {}, call.title), element("span.muted", {}, ` ${phase}`)),
      element("p", {}, mark(grade), ` ${text} `, element("span.muted", {}, meaningOf(this.points[place]))),
    );
    const x = this.#x(place);
    tooltip.style.left = `${x < this.width / 2 ? x + 14 : x - 14 - tooltip.offsetWidth}px`;
    tooltip.style.top = `${this.#y(value) + 10}px`;
  }

  #pick(place, gesture) {
    if (place < 0) return;
    this.current = place;
    this.onSelect(this.points[place].call, gesture);
    this.#describe(place);
  }

  #isDrag(event) {
    return this.pressed != null && Math.abs(event.offsetX - this.pressed) > 8;
  }

  #press(event) {
    if (event.button !== 0) return;
    this.pressed = event.offsetX;
    this.canvas.setPointerCapture(event.pointerId);
  }

  #move(event) {
    this.#describe(this.#isDrag(event) ? -1 : this.#nearest(event));
    if (!this.#isDrag(event)) return;
    this.#draw();
    this.pen.globalAlpha = 0.15;
    this.#box("accent", this.pressed, MARGIN.top, event.offsetX - this.pressed, this.height - MARGIN.top);
  }

  #release(event) {
    if (this.#isDrag(event)) {
      const [start, end] = [this.pressed, event.offsetX].map((x) => this.#placeAt(x)).sort((a, b) => a - b);
      this.#zoom(...(end > start ? [start, end] : [this.start, this.end]));
    } else if (this.pressed != null) {
      this.#pick(this.#nearest(event));
    }
    this.pressed = null;
  }

  #rest() {
    this.pressed = null;
    this.#describe(-1);
  }

  #step(event) {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!direction) return;
    event.preventDefault();
    const isCurrent = this.points[this.current]?.call === this.selected;
    const place = isCurrent ? this.current : this.points.findIndex((point) => point.call === this.selected);
    this.#pick(Math.max(this.start, Math.min(this.end - 1, place + direction)), "chart");
  }
}
