// One step of one rank: the columns of run_data.py and pair_data.py, and the tree of calls that pairs two runs.

/** A value of a column with few distinct values. */
export const pooled = (column, row) => column.pool[column.at[row]];

const NONE = Object.freeze([]);
const GOLDEN = "golden:"; // before the name of a call that only the golden run makes

const range = (start, end) => Array.from({ length: end - start }, (_, offset) => start + offset);

/** The records of one run. A record, a leaf (a tensor in its place in a record) and a tensor are row numbers. */
export class Run {
  /** `observations` tell which leaves hold the same value where a large step lacks the tensors themselves. */
  constructor(table, observations) {
    Object.assign(this, table);
    this.size = table.records.name.length;
    this.firstLeaf = [0];
    for (const leaves of table.records.leafCount) this.firstLeaf.push(this.firstLeaf.at(-1) + leaves);
    const isBrief = observations && this.leaves.tensor.includes(-1);
    this.value = (leaf) => (isBrief ? observations[leaf] : this.tensors.value[this.tensor(leaf)]);
    // A dump gives an optimizer's ops no parent. They end before its step does.
    for (let record = this.size - 1, step = -1; record >= 0; record--) {
      const [kind, , , , region] = pooled(this.records.nature, record);
      if (kind === "optimizer") step = record;
      else if (region === "optimizer" && this.records.parent[record] < 0) this.records.parent[record] = step;
    }
  }

  name = (record) => this.records.name[record];
  kind = (record) => pooled(this.records.nature, record)[0];
  op = (record) => pooled(this.records.nature, record)[1];
  isBackward = (record) => pooled(this.records.nature, record)[2];
  source = (record) => pooled(this.records.nature, record)[3];
  isOptimizer = (record) => Boolean(pooled(this.records.nature, record)[4]) || this.kind(record) === "optimizer";
  module = (record) => pooled(this.records.module, record);
  /** Its argument names and settings; undefined where a large step leaves them out. */
  detail = (record) => pooled(this.details, record);
  leavesOf = (record) => range(this.firstLeaf[record], this.firstLeaf[record + 1]);
  path = (leaf) => pooled(this.leaves.path, leaf);
  tensor = (leaf) => this.leaves.tensor[leaf];
  nonfinite = (leaf) => this.tensors.nonfinite[this.tensor(leaf)];
  /** The fill value and the number of fills, if the tensor looks masked. */
  mask = (leaf) => this.tensors.masked[this.tensor(leaf)];

  /** The leaves that a record gives: outputs, or for a backward record the gradients that it sends back. */
  results(record) {
    const givesAll = ["parameters_grad", "debug"].includes(this.kind(record));
    return this.leavesOf(record).filter((leaf) => givesAll || this.path(leaf).startsWith("output"));
  }

  inputs(record) {
    return this.leavesOf(record).filter((leaf) => /^(input|kwargs)/.test(this.path(leaf)));
  }

  type(leaf) {
    const [dtype, ...shape] = pooled(this.tensors.type, this.tensor(leaf));
    return {
      dtype: String(dtype)
        .replace(/^\w+\./, "")
        .toLowerCase(),
      shape: `[${shape.join(", ")}]`,
    };
  }

  /** A leaf's name in the words of its call: an argument, a parameter, or what a gradient belongs to. */
  leafLabel(record, leaf) {
    const path = this.path(leaf);
    const { forward } = this.records;
    if (this.kind(record) === "debug") return path || "value";
    if (!this.isBackward(record)) return this.#pathLabel(record, path);
    if (this.kind(record) === "parameters_grad") return `for ${path}`;
    const [section, place] = path.split(".");
    const subject = this.detail(record)?.gradientOf?.[section]?.[place];
    if (subject && forward[record] >= 0) return `for ${this.#pathLabel(forward[record], subject)}`;
    return `for ${section === "input" ? "output" : "input"} ${place}`;
  }

  #pathLabel(record, path) {
    const [section, key, ...rest] = path.split(".");
    const name = section === "input" ? this.detail(record)?.argumentNames[key] : key;
    if (section === "output" || !name) return path.replace(".", " ");
    return [name, ...rest].join(".") + (section === "buffers_after" ? " afterwards" : "");
  }

  /** A module's name inside the module around it, or an operation's name. */
  label(record) {
    const path = this.module(record);
    if (this.kind(record) !== "module" || !path) return this.op(record);
    const parent = this.records.parent[record];
    const outer = parent < 0 ? "" : `${this.module(parent)}.`;
    return path.startsWith(outer) ? path.slice(outer.length) : path;
  }

  /** The label with the path of its module. */
  title(record) {
    const path = this.module(record);
    if (!path) return this.op(record);
    return this.kind(record) === "module" ? path : `${path} › ${this.op(record)}`;
  }

  /** The records in which the inputs of a record first appear as outputs. */
  feeders(record) {
    const wanted = new Set(this.inputs(record).map(this.value));
    const found = [];
    for (const [other, leaf] of this.#holding(wanted, 0, record)) {
      const isMade = this.results(other).includes(leaf);
      if (isMade && !this.#isInside(other, record)) found.push(other);
      wanted.delete(this.value(leaf));
    }
    return [...new Set(found)];
  }

  /** The later forward records that take the outputs of a record, without the modules around those. */
  users(record) {
    const holders = [...this.#holding(new Set(this.results(record).map(this.value)), record + 1, this.size)];
    const found = holders.filter(([other, leaf]) => this.inputs(other).includes(leaf)).map(([other]) => other);
    const around = new Set(found.map((other) => this.records.parent[other]));
    return [...new Set(found)].filter((other) => !around.has(other));
  }

  *#holding(values, start, end) {
    values.delete(-1);
    for (let record = start; record < end; record++) {
      for (let leaf = this.firstLeaf[record]; leaf < this.firstLeaf[record + 1]; leaf++) {
        if (values.has(this.value(leaf)) && !this.isBackward(record)) yield [record, leaf];
      }
    }
  }

  #isInside(record, outer) {
    return record === outer || (record >= 0 && this.#isInside(this.records.parent[record], outer));
  }
}

/**
 * A call of the target run, of the golden run, or of both: `target` and `golden` are its records, or -1.
 * `run` and `record` name the first of them, and `gradients` are that record's backward records.
 */
class Call {
  parent = null;
  children = [];
  gradients = [];
  causes = [];
  /** The causes in the calls inside it. */
  innerCauses = NONE;
  /** The cause that an earlier step found in it, if this step does not find it again. */
  earlierCause = null;
  depth = 0;
  isOpen = false;

  constructor(run, target, golden, order) {
    this.run = run;
    this.target = target;
    this.golden = golden;
    this.order = order;
    this.record = target >= 0 ? target : golden;
  }

  get title() {
    return this.run.title(this.record);
  }

  /** Its name in an address. */
  get key() {
    return (this.target < 0 ? GOLDEN : "") + this.run.name(this.record);
  }

  *ancestors() {
    for (let call = this.parent; call; call = call.parent) yield call;
  }
}

export class Part {
  /** Every call, each before those inside it. */
  calls = [];
  roots = [];

  constructor(table, causes) {
    this.table = table;
    this.target = new Run(table.target, table.leafObservation);
    this.golden = table.golden ? new Run(table.golden) : null;
    this.callOf = new Map([
      [this.target, []],
      [this.golden, []],
    ]);
    const all = this.#addCalls(this.target, (record) => new Call(this.target, record, this.partner(record), record));
    if (this.golden) this.#addGoldenCalls(all);
    this.#arrange(all);
    const ofRank = causes.filter((cause) => table.merged || cause.rank === table.rank);
    this.causes = ofRank.filter((cause) => cause.step === table.step);
    this.hasSeveralReasons = causes.some((cause) => cause.number > 1);
    for (const cause of this.causes) this.#blame(cause);
    for (const cause of ofRank.filter(({ step, since }) => step === since && step < table.step)) {
      const call = this.named(cause.record);
      if (call && !call.causes.length) call.earlierCause = cause;
    }
  }

  partner(record) {
    return this.table.partner?.[record] ?? -1;
  }

  /** The call that a record belongs to. */
  call(run, record) {
    return this.callOf.get(run)[record];
  }

  named(name) {
    this.byName ??= new Map(this.target.records.name.map((one, record) => [one, record]));
    return this.call(this.target, this.byName.get(name));
  }

  /** The call with a key, or the first call of the module with that path. The root's path is a dot. */
  find(key) {
    const { target, golden } = this;
    if (golden && key.startsWith(GOLDEN))
      return this.call(golden, golden.records.name.indexOf(key.slice(GOLDEN.length)));
    const path = key === "." ? "" : key;
    const isIt = (call) =>
      call.target >= 0 && target.kind(call.target) === "module" && target.module(call.target) === path;
    return this.named(key) ?? this.calls.find(isIt);
  }

  #addCalls(run, make) {
    const callOf = this.callOf.get(run);
    const { forward } = run.records;
    const recomputed = new Set(run.records.recomputed);
    const added = [];
    for (let record = 0; record < run.size; record++) {
      if (forward[record] >= 0 || recomputed.has(record)) continue;
      callOf[record] = make(record);
      if (callOf[record].run === run) added.push(callOf[record]);
    }
    for (let record = 0; record < run.size; record++) {
      if (forward[record] < 0) continue;
      callOf[record] = callOf[forward[record]];
      if (callOf[record]?.run === run) callOf[record].gradients.push(record);
    }
    for (const call of added) call.parent = run.records.parent[call.record];
    return added;
  }

  /** A call that only the golden run makes stands after the last paired call before it. */
  #addGoldenCalls(all) {
    const paired = new Map(all.map((call) => [call.golden, call]));
    let order = -1;
    const make = (record) => {
      order = paired.get(record)?.order ?? order;
      return paired.get(record) ?? new Call(this.golden, -1, record, order + 0.5);
    };
    for (const call of this.#addCalls(this.golden, make)) all.push(call);
  }

  #arrange(all) {
    for (const call of all.sort((a, b) => a.order - b.order)) {
      call.parent = this.call(call.run, call.parent) ?? null;
      (call.parent?.children ?? this.roots).push(call);
    }
    const visit = (call, depth) => {
      call.depth = depth;
      this.calls.push(call);
      for (const child of call.children) visit(child, depth + 1);
    };
    for (const root of this.roots) visit(root, 0);
  }

  #blame(cause) {
    const call = this.named(cause.record);
    call?.causes.push(cause);
    for (const outer of call?.ancestors() ?? []) outer.innerCauses = [...outer.innerCauses, cause];
  }
}
