// The state of a page, kept after the # of its address so that links, Reload, Back and Forward restore it.

const PAUSE = 150; // milliseconds; browsers refuse a change of address for each repeat of a held key

let gesture;
let timer;
let pending;

/** Call `show` with the state now, and whenever the address changes. `isNew` is false after Reload, Back or Forward. */
export function follow(show) {
  const read = () => {
    clearTimeout(timer);
    gesture = pending = undefined;
    const isNew = history.state === null;
    history.replaceState("seen", "");
    return show(Object.fromEntries(new URLSearchParams(location.hash.slice(1))), isNew);
  };
  addEventListener("popstate", read);
  return read();
}

/** The address of a state. Empty values are left out. */
export function address(state) {
  return `#${new URLSearchParams(Object.entries(state).filter(([, value]) => value != null && value !== ""))}`;
}

/** Add a state to the history. A run of changes by one `continuous` gesture, such as typing, makes one entry. */
export function remember(state, continuous) {
  const hash = address(state);
  if (continuous && continuous === gesture) {
    clearTimeout(timer);
    [pending, timer] = [hash, setTimeout(flush, PAUSE)];
    return;
  }
  flush();
  if (hash === location.hash) return;
  gesture = continuous;
  history.pushState("seen", "", hash);
}

function flush() {
  if (pending) history.replaceState("seen", "", pending);
  pending = undefined;
}

addEventListener("click", flush, { capture: true }); // before a link is followed
