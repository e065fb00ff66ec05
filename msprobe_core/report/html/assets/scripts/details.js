// All that is known of the selected call.

import { address } from "msprobe/address.js";
import { errorText, graded, mark, meaningOf } from "msprobe/grades.js";
import { tensorFigures } from "msprobe/pictures.js";
import { count, element, folded, number } from "msprobe/shell.js";

const STATISTICS = ["min", "max", "mean", "norm"];
const MOST_ROWS = 40; // an optimizer's call may take thousands of tensors
const MOST_INNER_CAUSES = 3;
const MASK = "A mask fills the positions to ignore with such a value.";
const BRIEF = `In a step this large, only the calls near a cause or near the top of the model keep their shapes,
  statistics and settings. The comparison's CSV table has shapes and statistics for the others.`;
const NO_PICTURE = `No picture: that needs a tensor of several rows that a module takes or returns, or a saved one.
  A page draws the model's outputs, and then the tensors that add most error while there is room.`;
const FRAME = /^File (.*), line (\d+), in (.*?), \n (.*)$/s;

export class Details {
  constructor(onSelect) {
    this.view = document.getElementById("details");
    this.onSelect = onSelect;
  }

  /** `pictures` are by the place of their observation, and `effects` by module. */
  show(part, grader, pictures, effects) {
    Object.assign(this, { part, grader, pictures, effects });
    this.view.replaceChildren(element("p.muted", {}, "Select a call in the tree, or a point in the chart."));
  }

  select(call) {
    const { target, golden } = this.part;
    const sides = [
      { title: "Target", run: target, record: call.target },
      { title: "Golden", run: golden, record: call.golden },
    ].filter((side) => side.record >= 0);
    const { run, record } = call;
    const identities = sides.map((side) => this.#identity(side));
    const content = [
      element("h2", {}, call.title),
      this.#errors(call),
      this.#findings(call),
      element("table.identity", {}, element("tbody", {}, identities)),
      this.#tensors(call, run.isBackward(record) ? "Gradients" : "Tensors", [record]),
      this.#pictures(call),
      !run.detail(record) && element("p.hint", {}, BRIEF),
      this.#settings(call, sides),
      this.#links("Takes from", run, run.feeders(record)),
      this.#links("Feeds", run, run.users(record)),
      this.#tensors(call, "Gradients", call.gradients),
      sides.flatMap((side) => this.#stack(side)),
    ];
    this.view.replaceChildren(element("div", {}, ...content));
    this.view.scrollTop = 0;
  }

  /** Of the tensors that the call gives, and then of its gradients. The first is unfolded. */
  #pictures(call) {
    if (!this.part.golden || call.target < 0) return null;
    const { run } = call;
    const results = [call.record, ...call.gradients].flatMap((record) => {
      return run.results(record).map((leaf) => ({ record, leaf, reading: this.grader.reading(call, leaf) }));
    });
    const differing = results.filter(({ reading }) => reading?.value);
    const parts = differing
      .filter(({ reading }) => this.pictures[reading.place])
      .map(({ record, leaf, reading }) => {
        const name = `${run.isBackward(record) ? "the gradient " : ""}${run.leafLabel(record, leaf)}`;
        return folded(`In ${name}`, () => tensorFigures(this.pictures[reading.place]));
      });
    if (parts.length) parts[0].open = true;
    const content = parts.length ? parts : element("p.hint", {}, NO_PICTURE);
    return differing.length > 0 && [element("h3", {}, "Where it differs"), content].flat();
  }

  /** A module's errors under the names of the ranking. */
  #errors(call) {
    const [output] = this.grader.summary(call);
    const isModule = call.target >= 0 && call.run.kind(call.record) === "module";
    const effect = isModule ? this.effects.get(call.run.module(call.record)) : null;
    const accumulated = this.grader.accumulated?.(call);
    const figures = [
      isModule && output && this.part.table.isolation && ["Own error", output.text, "on the golden inputs"],
      accumulated != null && ["Accumulated error", errorText(accumulated), "in a plain run"],
      effect != null && ["Effect", errorText(effect), "estimated, on the model's outputs"],
    ].filter(Boolean);
    const items = figures.map(([name, value, meaning]) => {
      return element("div", {}, element("dt", {}, name), element("dd", {}, element("b", {}, value), ` ${meaning}`));
    });
    return items.length > 0 && element("dl.figures", {}, items);
  }

  #findings(call) {
    const inner = call.innerCauses.slice(0, MOST_INNER_CAUSES).map((cause) => this.#innerCause(cause));
    const [output, gradients] = this.grader.summary(call);
    const text = call.causes.length ? "" : this.#standing(call);
    return [
      ...call.causes.map((cause) => this.#cause(cause)),
      ...inner,
      text !== "" && element("p.finding", {}, text),
      this.#links("Its output follows from", this.part.target, this.#sources(call, output)),
      text !== "" && this.#links("Its gradients follow from", this.part.target, this.#sources(call, gradients)),
    ].flat();
  }

  #cause(cause) {
    const outcome = cause.other_shape ? "another shape" : errorText(cause.output_error);
    const errors = `Error ${errorText(cause.input_error)} going in, ${outcome} coming out.`;
    return element(
      "div.finding.guilty",
      {},
      element("p", {}, mark(this.grader.blame), " ", this.#number(cause), cause.message),
      cause.since < cause.step &&
        element("p.errors", {}, `It was first blamed in step ${cause.since}, and acts again here.`),
      cause.measuredAt !== "" && element("p.errors", {}, `${errors} ${cause.measuredAt}`),
    );
  }

  #innerCause(cause) {
    const link = this.#link(this.part.named(cause.record));
    return element(
      "p.finding.guilty",
      {},
      "A cause lies inside it, in ",
      link,
      ": ",
      this.#number(cause),
      cause.message,
    );
  }

  #number(cause) {
    return this.part.hasSeveralReasons && `(${cause.number}) `;
  }

  /** The records of the causes outside a call that the error of a reading can come from. */
  #sources(call, reading) {
    const causes = reading?.sources ?? [];
    const outer = causes.filter((cause) => !call.causes.includes(cause) && !call.innerCauses.includes(cause));
    return [...new Set(outer)].map((cause) => this.part.named(cause.record)?.record);
  }

  #standing(call) {
    if (this.part.golden && (call.target < 0 || call.golden < 0)) {
      const run = call.target < 0 ? "target" : "golden";
      return `This call has no partner in the ${run} run. Its effect shows in the next tensor that both runs have.`;
    }
    const [output, gradients] = this.grader.summary(call);
    const how = this.part.table.isolation ? " in isolation" : "";
    const sentences = [
      call.earlierCause && `In step ${call.earlierCause.step}: ${call.earlierCause.message}.`,
      output && `Output${how}: ${meaningOf(output)}.`,
      gradients && `Gradients${how}: ${meaningOf(gradients)}.`,
      output?.grade.why ?? gradients?.grade.why,
    ];
    return sentences.filter(Boolean).join(" ");
  }

  #identity({ title, run, record }) {
    const source = run.source(record);
    const frame = this.#frames(run, record).find((one) => one.place === source);
    return element(
      "tr",
      {},
      element("th", {}, this.part.golden ? title : "Record"),
      element(
        "td",
        {},
        element("p", {}, element("code", {}, run.name(record))),
        source && element("p.muted", {}, place(source)),
        frame && element("p.muted", {}, element("code", {}, frame.code)),
      ),
    );
  }

  #tensors(call, heading, records) {
    const leaves = records.flatMap((record) => call.run.leavesOf(record).map((leaf) => [record, leaf]));
    const hasValues = leaves.some(([, leaf]) => call.run.tensors.max[call.run.tensor(leaf)] != null);
    if (!leaves.length) return null;
    const rows = leaves.slice(0, MOST_ROWS).flatMap(([record, leaf]) => this.#tensor(call, record, leaf));
    const head = element(
      "tr",
      {},
      element("td"),
      STATISTICS.map((name) => element("th", {}, name)),
    );
    return [
      element("h3", {}, heading, this.part.table.isolation && " in isolation"),
      element("table.tensors", {}, hasValues && element("thead", {}, head), element("tbody", {}, rows)),
      rest(leaves, "more tensor"),
    ];
  }

  #tensor(call, record, leaf) {
    const { golden, table } = this.part;
    const { run } = call;
    const other = run === golden ? -1 : (table.leafPartner?.[leaf] ?? -1);
    const reading = run === golden ? null : this.grader.reading(call, leaf);
    const types = [describe(run, leaf), ...(other < 0 ? [] : [describe(golden, other)])];
    const worst = table.observations?.worstRow[reading?.place];
    const remarks = [
      masking(run, leaf) ?? (other < 0 ? null : masking(golden, other)),
      worst && `Its worst row is [${worst[0].join(", ")}], with an error of ${errorText(worst[1])}.`,
    ].filter(Boolean);
    const title = element(
      "div",
      {},
      element("b", {}, run.leafLabel(record, leaf)),
      element("span.muted", {}, [...new Set(types)].join(" against ")),
      golden && reading && element("span", { title: explain(reading) }, graded(reading, this.part.hasSeveralReasons)),
      golden && other < 0 && !reading && element("span.tag", {}, "unpaired"),
    );
    return [
      element("tr.title", {}, element("th", { colSpan: 1 + STATISTICS.length }, title)),
      values(golden ? (run === golden ? "golden" : "target") : "", run, leaf),
      other >= 0 && values("golden", golden, other),
      remarks.length > 0 &&
        element("tr.remark", {}, element("td", { colSpan: 1 + STATISTICS.length }, remarks.join(" "))),
    ];
  }

  #settings(call, sides) {
    const all = sides.map(({ run, record }) => run.detail(record)?.settings ?? {});
    const names = [...new Set(all.flatMap(Object.keys))];
    const isNews = (message) => !call.causes.some((cause) => cause.message.includes(message));
    const objections = (this.part.table.objections?.[call.target] ?? []).filter(isNews);
    const rows = names.map((name) => {
      const found = all.map((settings) => (Object.hasOwn(settings, name) ? settings[name] : []));
      const spellings = [...new Set(found.map(([own]) => own).filter(Boolean))].join(" / ");
      const cells = found.map(([, value]) => element("td", {}, element("code", {}, value ?? "–")));
      return element("tr", {}, element("th", {}, spellings), cells);
    });
    const head = element(
      "tr",
      {},
      element("td"),
      sides.map(({ title }) => element("th", {}, title)),
    );
    return (
      rows.length + objections.length > 0 && [
        element("h3", {}, "Arguments and settings"),
        ...objections.map((message) => element("p.warn", {}, `≠ ${message}`)),
        rows.length > 0 &&
          element("table.pairs", {}, sides.length > 1 && element("thead", {}, head), element("tbody", {}, rows)),
      ]
    );
  }

  #links(heading, run, records) {
    const calls = records.map((record) => this.part.call(run, record)).filter(Boolean);
    const items = calls.slice(0, MOST_ROWS).map((call) => {
      const [reading] = this.grader.summary(call);
      const link = [call.causes.length > 0 && this.#number(call.causes[0]), this.#link(call)];
      return element("li", {}, link, reading && [" ", ...graded(reading, this.part.hasSeveralReasons)]);
    });
    return items.length > 0 && [element("h3", {}, heading), element("ul.links", {}, items), rest(calls, "more call")];
  }

  #link(call) {
    const { step, rank } = this.part.table;
    const onclick = (event) => {
      if (event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      event.stopPropagation();
      this.onSelect(call);
    };
    return element("a", { href: address({ step, rank, call: call.key }), onclick }, call.title);
  }

  #frames(run, record) {
    return (run.stacks[run.stackOf[record]] ?? []).map((frame) => {
      const [, file, line, inside, code] = FRAME.exec(run.frames[frame]) ?? [];
      return file ? { place: `${file}:${line}`, inside, code: code.trim() } : { code: run.frames[frame] };
    });
  }

  #stack({ title, run, record }) {
    const items = this.#frames(run, record).map((frame) => {
      const where = frame.place && element("span.muted", {}, place(frame.place), ` in ${frame.inside}`);
      return element("li", {}, where, element("pre", {}, frame.code));
    });
    const heading = `${this.part.golden ? `${title} stack` : "Stack"}, innermost first`;
    return items.length
      ? [element("details", {}, element("summary", {}, heading), element("ol.stack", {}, items))]
      : [];
  }
}

function place(source) {
  return element("span", { title: source }, source.split("/").slice(-2).join("/"));
}

function describe(run, leaf) {
  if (run.tensor(leaf) < 0) return "";
  const { dtype, shape } = run.type(leaf);
  if (run.mask(leaf)) return `${dtype} ${shape}, masked`;
  return `${dtype} ${shape}${run.nonfinite(leaf) ? ` with ${run.nonfinite(leaf)}` : ""}`;
}

function masking(run, leaf) {
  const [fill, fills] = run.mask(leaf) ?? [];
  if (!fill) return null;
  if (!fills) return `It holds ${fill}. ${MASK}`;
  return `It holds ${fill} in ${count(fills, "place")}. ${MASK} The figures are those of the other elements.`;
}

function explain(reading) {
  const { method, from, allowed } = reading;
  const limit = allowed == null ? "" : `, and up to ${errorText(allowed)} would pass`;
  return `${meaningOf(reading)}. Measured from ${method}. It was made from inputs ${errorText(from)} off${limit}.`;
}

function values(title, run, leaf) {
  const found = STATISTICS.map((name) => run.tensors[name][run.tensor(leaf)]);
  const cells = found.map((value, place) => element("td", { title: STATISTICS[place] }, number(value)));
  return found.some((value) => value != null) && element("tr.values", {}, element("th", {}, title), cells);
}

function rest(all, noun) {
  return all.length > MOST_ROWS && element("p.hint", {}, `And ${count(all.length - MOST_ROWS, noun)}.`);
}
