// The calls as a tree, with search, filters and keys. Only the rows in view exist as elements.

import { errorText, graded } from "msprobe/grades.js";
import { count, element } from "msprobe/shell.js";

const ROW = 26; // pixels, as in explorer.css
const SPARE_ROWS = 5;
const ROWS_AT_FIRST = 24; // levels are unfolded while they fit in this many rows

export class Tree {
  rows = [];
  drawn = new Map();
  filter = "all";

  /** `onNarrow` is called when the reader has changed the search or the filter. */
  constructor(onSelect, onNarrow) {
    this.view = document.getElementById("tree");
    this.search = document.getElementById("search");
    this.buttons = document.querySelectorAll("#filters button");
    this.hasAccumulated = Boolean(document.getElementById("accumulated"));
    this.onSelect = onSelect;
    this.view.onscroll = () => this.#follow();
    this.view.onkeydown = (event) => this.#press(event);
    this.search.oninput = () => {
      this.isJustTyped = true;
      this.#narrow();
      onNarrow("search");
    };
    this.search.onkeydown = (event) => this.#pressInSearch(event);
    for (const button of this.buttons) {
      button.onclick = () => {
        this.narrowTo(this.search.value, button.dataset.filter);
        onNarrow();
      };
    }
    addEventListener("keydown", (event) => {
      if (event.key !== "/" || event.target === this.search) return;
      event.preventDefault();
      this.search.focus();
    });
    new ResizeObserver(() => this.#follow()).observe(this.view);
  }

  show(part, grader) {
    Object.assign(this, { part, grader, selected: null });
    let shown = part.roots.length;
    for (let level = part.roots.filter((call) => !call.run.isOptimizer(call.record)); level.length; ) {
      const next = level.flatMap((call) => call.children);
      shown += next.length;
      if (shown > ROWS_AT_FIRST && level.filter((call) => call.children.length).length > 1) break;
      for (const call of level) call.isOpen = true;
      level = next;
    }
  }

  narrowTo(search = "", filter = "all") {
    this.search.value = search;
    this.filter = [...this.buttons].some((button) => button.dataset.filter === filter) ? filter : "all";
    this.#narrow();
  }

  /** The number of the cause whose consequences alone are shown, if any. */
  get causeNumber() {
    return this.filter.startsWith("from-") ? Number(this.filter.slice("from-".length)) : null;
  }

  get firstMatch() {
    return this.matches?.values().next().value;
  }

  isMatch(call) {
    return this.matches?.has(call) ?? true;
  }

  /** Lift a search or a filter that hides a call. */
  uncover(call) {
    if (this.kept && !this.kept.has(call)) this.narrowTo();
  }

  /** Mark a call and bring it into view. */
  select(call) {
    this.selected = call;
    this.#reveal();
  }

  #reveal() {
    for (const outer of this.selected?.ancestors() ?? []) this.#setOpen(outer, true);
    this.#list();
    const { view } = this;
    const top = this.rows.indexOf(this.selected) * ROW;
    const nearest = Math.max(top + ROW - view.clientHeight, Math.min(top, view.scrollTop));
    view.scrollTop = Math.abs(nearest - view.scrollTop) > 2 * ROW ? top - view.clientHeight / 2 : nearest;
    this.#draw();
  }

  #narrow() {
    const words = this.search.value.toLowerCase().replaceAll(" > ", " › ").split(/\s+/).filter(Boolean);
    const { calls } = this.part;
    const isNarrowed = words.length > 0 || this.filter !== "all";
    const found = isNarrowed ? calls.filter((call) => this.#passes(call) && this.#mentions(call, words)) : calls;
    this.matches = isNarrowed ? new Set(found) : null;
    this.kept = isNarrowed ? new Set(found) : null;
    this.folded = new Set();
    for (const call of this.kept ?? []) if (call.parent) this.kept.add(call.parent);
    for (const button of this.buttons) button.ariaPressed = button.dataset.filter === this.filter;
    const total = count(calls.length, "call");
    const tally = isNarrowed ? `${found.length.toLocaleString("en")} of ${total}` : total + madeOf(this.part.table);
    document.getElementById("matches").value = tally;
    this.#reveal();
  }

  #passes(call) {
    if (this.filter === "cause") return call.causes.length > 0;
    if (this.filter === "unpaired") return call.target < 0 || call.golden < 0;
    if (this.causeNumber) {
      const isIt = (cause) => cause.number === this.causeNumber;
      // A cause in the forward pass changes nearly every gradient, so only its own pass tells it from the others.
      const follows = (reading) => reading?.sources?.some((cause) => isIt(cause) && cause.phase === reading.phase);
      return call.causes.some(isIt) || this.grader.summary(call).some(follows);
    }
    return this.filter === "all" || this.grader.summary(call).some((reading) => reading?.grade.isNotable);
  }

  #mentions(call, words) {
    if (!words.length) return true;
    const { target, golden } = this.part;
    const about = (run, record) => (record < 0 ? "" : `${run.name(record)} ${run.title(record)} ${run.source(record)}`);
    call.words ??= [about(target, call.target), about(golden, call.golden), ...call.gradients.map(call.run.name)]
      .concat(call.causes.map((cause) => cause.message))
      .join(" ")
      .toLowerCase();
    return words.every((word) => call.words.includes(word));
  }

  // While the tree is narrowed it starts unfolded, and the folds of the whole tree wait unchanged.
  #isOpen(call) {
    return this.kept ? !this.folded.has(call) : call.isOpen;
  }

  #setOpen(call, isOpen) {
    if (!this.kept) call.isOpen = isOpen;
    else if (isOpen) this.folded.delete(call);
    else this.folded.add(call);
  }

  #hasRowsInside(call) {
    return call.children.some((child) => !this.kept || this.kept.has(child));
  }

  #toggle(call) {
    this.#setOpen(call, !this.#isOpen(call));
    this.#list();
    this.#draw();
  }

  #list() {
    this.rows = [];
    const add = (call) => {
      if (this.kept && !this.kept.has(call)) return;
      this.rows.push(call);
      if (this.#isOpen(call)) call.children.forEach(add);
    };
    this.part.roots.forEach(add);
    this.view.firstChild.style.height = `${this.rows.length * ROW}px`;
  }

  #draw() {
    const textContent = this.kept ? "No call matches." : "No call was recorded.";
    Object.assign(document.getElementById("no-rows"), { textContent, hidden: this.rows.length > 0 });
    this.view.firstChild.replaceChildren();
    this.drawn.clear();
    this.#follow();
  }

  /** Add the rows that have come into view, and drop those that have left it. */
  #follow() {
    const { view, drawn } = this;
    const start = Math.max(0, Math.floor(view.scrollTop / ROW) - SPARE_ROWS);
    const end = Math.min(this.rows.length, Math.ceil((view.scrollTop + view.clientHeight) / ROW) + SPARE_ROWS);
    for (const [place, row] of drawn) {
      if (place >= start && place < end) continue;
      row.remove();
      drawn.delete(place);
    }
    for (let place = end - 1; place >= start; place--) {
      if (drawn.has(place)) continue;
      drawn.set(place, view.firstChild.insertBefore(this.#row(this.rows[place], place), drawn.get(place + 1) ?? null));
    }
    view.setAttribute("aria-activedescendant", view.querySelector("[aria-selected=true]")?.id ?? "");
  }

  #row(call, place) {
    const canFold = this.#hasRowsInside(call);
    const fold = element("span.fold", {}, canFold && (this.#isOpen(call) ? "▾" : "▸"));
    fold.style.marginLeft = `calc(${Math.min(call.depth, 10)} * var(--indent))`;
    const inside = call.innerCauses.length > 0 && element("span.bad", { title: "holds a cause" }, " ◇");
    const [first, second] = this.#names(call);
    const figures = this.grader.summary(call).map((reading) => reading && graded(reading, this.part.hasSeveralReasons));
    if (this.hasAccumulated) {
      const accumulated = this.grader.accumulated(call);
      figures.splice(1, 0, accumulated != null && errorText(accumulated));
    }
    const row = element(
      "div.row",
      { id: `row-${place}`, role: "treeitem", ariaLevel: call.depth + 1, ariaSelected: call === this.selected },
      element("span", { title: call.run.name(call.record) }, fold, first, inside),
      element("span.muted", {}, second),
      figures.map((figure) => element("span", {}, figure)),
    );
    if (canFold) row.ariaExpanded = this.#isOpen(call);
    row.classList.toggle("guilty", call.causes.length > 0);
    row.classList.toggle("around", this.matches?.has(call) === false);
    row.style.top = `${place * ROW}px`;
    // A press redraws the rows, so the click that would follow it never arrives.
    row.onmousedown = (event) => {
      event.preventDefault();
      this.view.focus({ preventScroll: true });
      if (canFold && (event.target === fold || event.detail === 2)) this.#toggle(call);
      else this.onSelect(call);
    };
    return row;
  }

  #names(call) {
    const { target, golden } = this.part;
    const lacking = (text) => element("span.tag", {}, text);
    if (call.target < 0) {
      const whereNarrow = element("span.narrow", {}, name(golden, call.golden), " ");
      return [[whereNarrow, lacking("only in golden")], name(golden, call.golden)];
    }
    const ours = name(target, call.target, "b");
    if (golden && call.golden >= 0) return [ours, name(golden, call.golden)];
    if (golden) return [[ours, element("span.narrow", {}, " ", lacking("only in target"))], lacking("only in target")];
    return [ours, target.results(call.target).map((leaf) => target.type(leaf).shape)[0]];
  }

  #press(event) {
    const call = this.selected;
    const place = this.rows.indexOf(call);
    const page = Math.floor(this.view.clientHeight / ROW);
    const moves = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, Home: -Infinity, End: Infinity };
    const canFold = place >= 0 && this.#hasRowsInside(call);
    const isOpen = canFold && this.#isOpen(call);
    let next;
    if (event.key in moves) next = this.rows[Math.max(0, Math.min(this.rows.length - 1, place + moves[event.key]))];
    else if (canFold && ["Enter", " ", isOpen ? "ArrowLeft" : "ArrowRight"].includes(event.key)) this.#toggle(call);
    else if (event.key === "ArrowRight") next = isOpen && this.rows[place + 1];
    else if (event.key === "ArrowLeft") next = call?.parent;
    else return;
    event.preventDefault();
    if (next) this.onSelect(next, "tree");
  }

  /** Enter goes to the call with that very title, and then from match to match; the down arrow goes into the tree. */
  #pressInSearch(event) {
    if (!["Enter", "ArrowDown"].includes(event.key)) return;
    event.preventDefault();
    const matches = [...(this.matches ?? [])];
    const exact = this.isJustTyped && matches.find((call) => call.title === this.search.value.trim());
    this.isJustTyped = false;
    if (matches.length)
      this.onSelect(exact || matches[(matches.indexOf(this.selected) + 1) % matches.length], "matches");
    if (event.key === "ArrowDown") this.view.focus();
  }
}

/** The records that the calls consist of, which are what the top of the page counts. */
function madeOf({ golden, records: [paired, ours, theirs] }) {
  const unpaired = ours + theirs ? `, ${(ours + theirs).toLocaleString("en")} unpaired` : "";
  return ` (${count(paired, golden ? "paired record" : "record")}${unpaired})`;
}

/** A module's name, in `emphasis`, and its class; or an operation's name. */
function name(run, record, emphasis = "span") {
  const [label, op] = [run.label(record), run.op(record)];
  const text = element(run.kind(record) === "module" ? emphasis : "span", {}, label);
  return element("span", {}, text, label !== op && element("span.muted", {}, ` ${op}`));
}
