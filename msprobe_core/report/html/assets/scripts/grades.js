// What the marks in the chart and the tree mean. A comparison grades errors; a single run grades magnitudes.

import { pooled } from "msprobe/model.js";
import { element, number } from "msprobe/shell.js";

// Each has a shape of its own, so that colour is never the only signal. A higher weight is worse.
const grade = (weight, sign, colour, meaning, isNotable = false) => ({ weight, sign, colour, meaning, isNotable });
const UNKNOWN = grade(0, "", "muted", "has no values to compare");
const SAME = grade(1, "=", "muted", "equal");
const ROUNDING = grade(2, "●", "good", "within rounding");
const QUANTISED = grade(2.5, "●", "accent", "within what its quantisation explains");
const TOLERATED = {
  ...grade(3, "□", "muted", "larger, but not blamed", true),
  why: "Usually an error of rounding or quantisation was handed on or grew, or the runs implement this step differently and agree again later.",
};
const INHERITED = grade(4, "▲", "warn", "inherited from an earlier difference", true);
const EARLIER = {
  ...grade(4.5, "◇", "warn", "blamed in an earlier step", true),
  why: "In this step its inputs or weights differ too much to tell whether it still adds an error of its own.",
};
const WITHIN = grade(5, "◇", "bad", "from a cause inside the call", true);
const CAUSE = grade(6, "◆", "bad", "introduced here", true);
const FINITE = grade(1, "●", "accent", "finite");
const MASKED = grade(2, "□", "muted", "masked: only the other elements count");
const NONFINITE = grade(4, "✕", "warn", "holds NaN or Inf", true);
const ORIGIN = grade(5, "◆", "bad", "NaN or Inf enters here", true);

// An error this many times larger than its inputs allow, and than any cause, does not come from them.
const ECHO = 8;

export function errorText(error) {
  if (!error) return "0";
  if (error >= 0.01 && error < 9.95) return error.toPrecision(2);
  if (error >= 9.95 && error < 1e4) return number(error, 2);
  return error.toExponential(1).replace("-", "−").replace("+", "");
}

export function mark({ sign, colour, meaning }) {
  const node = element("i.mark", { title: meaning }, sign);
  node.style.color = `var(--${colour})`;
  return node;
}

/** A reading's mark and value, with the numbers of the causes that it follows from where a page has several. */
export function graded(reading, isNumbered) {
  const numbers = isNumbered && reading.grade === INHERITED ? numbersOf(reading.sources) : [];
  const isRange = numbers.length > 2 && numbers.at(-1) - numbers[0] === numbers.length - 1;
  const shown = isRange ? `${numbers[0]}–${numbers.at(-1)}` : `${numbers}`;
  const from = numbers.length > 0 && element("small", { title: meaningOf(reading) }, ` (${shown})`);
  return [mark(reading.grade), " ", reading.text, from];
}

/** What a reading's mark means, with the causes that it follows from. */
export function meaningOf({ grade, sources }) {
  const numbers = grade === INHERITED ? numbersOf(sources) : [];
  const list = new Intl.ListFormat("en").format(numbers.map(String));
  return numbers.length ? `a consequence of cause${numbers.length > 1 ? "s" : ""} ${list}` : grade.meaning;
}

/** The numbers of the cards of some causes. */
function numbersOf(causes = []) {
  return [...new Set(causes.map((cause) => cause.number))].sort((a, b) => a - b);
}

/** A reading is the `grade`, `value` and `text` of one tensor. A point is one with its `call` and `phase`. */
class Grader {
  constructor(part) {
    this.part = part;
  }

  /** The worst readings of a call's outputs and of its gradients; null where it has none. */
  summary(call) {
    const isBackward = call.run.isBackward(call.record);
    call.summary ??= [
      this.#worst(call, isBackward ? [] : [call.record], false),
      this.#worst(call, isBackward ? [call.record] : call.gradients, true),
    ];
    return call.summary;
  }

  #worst(call, records, isBackward) {
    let worst = null;
    for (const leaf of call.target < 0 ? [] : records.flatMap((record) => call.run.results(record))) {
      const one = this.reading(call, leaf);
      if (one && (!worst || (one.grade.weight - worst.grade.weight || one.value - worst.value) > 0)) worst = one;
    }
    const isBlamed = call.causes.some((cause) => (cause.phase === "backward") === isBackward);
    return isBlamed ? new Reading({ ...(worst ?? { special: "" }), grade: this.blame }) : worst;
  }
}

export class Errors extends Grader {
  blame = CAUSE;
  nothing = "No tensor could be compared, so there is nothing to draw. The tree below shows the calls of both runs.";

  constructor(part) {
    super(part);
    this.seen = part.table.observations;
    this.band = part.table.rounding;
    this.largestFound = part.table.findings.reduce((most, [place]) => Math.max(most, this.seen.error[place]), 0);
    // The verdict has the last word: a finding that it dropped is the echo of another rank or step.
    const blamed = new Map(part.causes.map((cause) => [cause.record, cause]));
    const causeOf = (finding) => blamed.get(part.table.findings[finding][1]) ?? [];
    this.sources = { ...this.seen.origins, pool: this.seen.origins.pool.map((findings) => findings.flatMap(causeOf)) };
    const upheld = part.table.findings.filter(([, record]) => blamed.has(record));
    this.culprits = new Map(upheld.map(([place, record]) => [place, part.named(record)]));
  }

  /** In isolation, a module's own error also lies in what it passes to its children. */
  summary(call) {
    const [own, , ownGradient] = this.part.table.isolation?.[call.target] ?? [];
    const readings = super.summary(call);
    if (own == null && ownGradient == null) return readings;
    return [own, ownGradient].map((value, place) => {
      const reading = readings[place];
      if (!value || reading?.special || reading?.value >= 0.9 * value) return reading;
      const isOwn = (cause) => cause.module === call.run.module(call.record);
      let found = call.innerCauses.some(isOwn) || call.causes.length ? WITHIN : TOLERATED;
      if (value <= this.band) found = ROUNDING;
      return new Reading({ grade: reading?.grade === CAUSE ? CAUSE : found, value, method: "tensors" });
    });
  }

  /** A module's error in a plain run, beside an isolated one; null where that was not measured. */
  accumulated(call) {
    return this.part.table.isolation?.[call.target]?.[1] ?? null;
  }

  reading(call, leaf) {
    const place = this.part.table.leafObservation[leaf];
    return place < 0 ? null : this.#read(place, call);
  }

  points() {
    const points = [];
    for (let place = 0; place < this.seen.call.length; place++) {
      const call = this.culprits.get(place) ?? this.part.call(this.part.target, this.seen.call[place]);
      const point = this.#read(place, call);
      const isEqualWeight = point.grade === SAME && ["weight", "state"].includes(point.role);
      const isMeasured = point.special == null || point.grade.weight > TOLERATED.weight;
      if (call && isMeasured && !isEqualWeight) points.push(point);
    }
    // A cause that only an experiment or the whole update shows belongs to no one tensor of the dumps.
    const drawn = new Set(this.culprits.values());
    for (const { record, phase, method, input_error: from, output_error: value } of this.part.causes) {
      const call = this.part.named(record);
      if (!call || !method || drawn.has(call)) continue;
      const isBefore = (point) =>
        point.phase === phase && (point.call.record - call.record) * (phase === "backward" ? -1 : 1) <= 0;
      const place = points.findLastIndex(isBefore) + 1 || (phase === "forward" ? 0 : points.length);
      points.splice(place, 0, new Reading({ grade: CAUSE, value, from, method, call, phase }));
    }
    return points;
  }

  #read(place, call) {
    const [phase, role, isDownstream, isLacking, method, relation, isQuantised] = pooled(this.seen.nature, place);
    const value = this.seen.error[place] ?? 2;
    const [from, allowed] = [this.seen.inherited[place], this.seen.allowed[place]];
    const follows = role === "state" || value <= ECHO * Math.max(allowed ?? Infinity, this.largestFound);
    let found = isDownstream && follows ? INHERITED : TOLERATED;
    if (isQuantised && found === TOLERATED) found = QUANTISED;
    if (value <= this.band) found = value ? ROUNDING : SAME;
    if (relation === "unknown") found = UNKNOWN;
    const sources = pooled(this.sources, place);
    const isInside = (cause) =>
      cause.phase === phase && (call.innerCauses.includes(cause) || call.causes.includes(cause));
    if (call && found === INHERITED && sources.some(isInside)) found = WITHIN;
    if (call?.earlierCause?.phase === phase && found.isNotable) found = EARLIER;
    if (call && this.culprits.get(place) === call) found = CAUSE;
    const shape = isLacking ? "in one run" : "other shape";
    const special = { shape, nonfinite: "NaN or Inf", mask: "other mask", unknown: "" }[relation];
    const height = relation === "nonfinite" ? Infinity : value;
    return new Reading({
      grade: found,
      value: height,
      special,
      call,
      phase,
      role,
      method,
      from,
      allowed,
      sources,
      place,
    });
  }
}

export class Magnitudes extends Grader {
  blame = ORIGIN;
  band = 0;
  nothing = "This dump holds no values, so there is nothing to draw. The tree below shows its calls.";

  reading(call, leaf) {
    const run = this.part.target;
    const [high, low] = [run.tensors.max[run.tensor(leaf)], run.tensors.min[run.tensor(leaf)]];
    if (run.mask(leaf)) {
      const value = run.mask(leaf)[1] ? Math.max(high, -low) : 0;
      return new Reading({ grade: MASKED, value, special: run.mask(leaf)[1] ? null : "masked", call });
    }
    const special = run.nonfinite(leaf)?.replace(/\d[\d,]* /g, "");
    if (special) return new Reading({ grade: NONFINITE, value: Infinity, special, call });
    return high == null ? null : new Reading({ grade: FINITE, value: Math.max(high, -low), call });
  }

  points() {
    const run = this.part.target;
    const drawn = new Set();
    const points = [];
    for (let record = 0; record < run.size; record++) {
      const call = this.part.call(run, record);
      const cause = call?.causes.find((one) => one.record === run.name(record));
      const phase = run.isOptimizer(record) ? "optimizer" : run.isBackward(record) ? "backward" : "forward";
      const fresh = call ? run.results(record).filter((leaf) => !drawn.has(run.tensor(leaf))) : [];
      for (const leaf of fresh) {
        drawn.add(run.tensor(leaf));
        const point = this.reading(call, leaf);
        if (point && !(cause && point.grade === NONFINITE)) points.push(Object.assign(point, { phase }));
      }
      if (cause) points.push(new Reading({ grade: ORIGIN, value: Infinity, special: "NaN or Inf", call, phase }));
    }
    return points;
  }
}

class Reading {
  constructor(facts) {
    Object.assign(this, facts);
  }

  get text() {
    return this.special ?? (this.method ? errorText(this.value) : number(this.value));
  }
}
