// All that is known of the selected call.

import { errorText, mark } from "msprobe/grades.js";
import { count, element, number } from "msprobe/shell.js";

const STATISTICS = ["min", "max", "mean", "norm"];
const MOST_ROWS = 40; // an optimizer's call may take thousands of tensors
const BRIEF = `In a step this large, only the calls near a cause or near the top of the model keep their shapes,
  statistics and settings. The comparison's CSV table has shapes and statistics for the others.`;
const FRAME = /^File (.*), line (\d+), in (.*?), \n (.*)$/s;

export class Details {
  constructor(onSelect) {
    this.view = document.getElementById("details");
    this.onSelect = onSelect;
  }

  show(part, grader) {
    Object.assign(this, { part, grader });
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
      this.#findings(call),
      element("table.identity", {}, element("tbody", {}, identities)),
      this.#tensors(call, run.isBackward(record) ? "Gradients" : "Tensors", [record]),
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

  #findings(call) {
    const { blame } = this.grader;
    const said = call.causes.map((cause) => element("p.finding.guilty", {}, mark(blame), " ", cause.message));
    const text = said.length ? "" : this.#standing(call);
    return text ? [element("p.finding", {}, text)] : said;
  }

  #standing(call) {
    if (this.part.golden && (call.target < 0 || call.golden < 0)) {
      const run = call.target < 0 ? "target" : "golden";
      return `This call has no partner in the ${run} run. Its effect shows in the next tensor that both runs have.`;
    }
    const [output, gradients] = this.grader.summary(call).map((reading) => reading?.grade);
    const sentences = [
      call.holdsCause && "A cause lies inside it.",
      output && `Output: ${output.meaning}.`,
      gradients && `Gradients: ${gradients.meaning}.`,
      output?.why ?? gradients?.why,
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
      element("h3", {}, heading),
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
    const title = element(
      "div",
      {},
      element("b", {}, run.leafLabel(record, leaf)),
      element("span.muted", {}, [...new Set(types)].join(" against ")),
      golden && reading && element("span", { title: explain(reading) }, mark(reading.grade), " ", reading.text),
      golden && other < 0 && !reading && element("span.tag", {}, "unpaired"),
    );
    return [
      element("tr.title", {}, element("th", { colSpan: 1 + STATISTICS.length }, title)),
      values(golden ? (run === golden ? "golden" : "target") : "", run, leaf),
      other >= 0 && values("golden", golden, other),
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
      const onclick = (event) => {
        event.preventDefault();
        this.onSelect(call);
      };
      const [reading] = this.grader.summary(call);
      const link = element("a", { href: "#explorer", onclick }, call.title);
      return element("li", {}, link, reading && [" ", mark(reading.grade), " ", reading.text]);
    });
    return items.length > 0 && [element("h3", {}, heading), element("ul.links", {}, items), rest(calls, "more call")];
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
  return `${dtype} ${shape}${run.nonfinite(leaf) ? ` with ${run.nonfinite(leaf)}` : ""}`;
}

function explain({ grade, method, from, allowed }) {
  const limit = allowed == null ? "" : `, and up to ${errorText(allowed)} would pass`;
  return `Error ${grade.meaning}, measured from ${method}. It was made from inputs ${errorText(from)} off${limit}.`;
}

function values(title, run, leaf) {
  const found = STATISTICS.map((name) => run.tensors[name][run.tensor(leaf)]);
  const cells = found.map((value) => element("td", {}, number(value)));
  return found.some((value) => value != null) && element("tr.values", {}, element("th", {}, title), cells);
}

function rest(all, noun) {
  return all.length > MOST_ROWS && element("p.hint", {}, `And ${count(all.length - MOST_ROWS, noun)}.`);
}
