"""See optax's steps, and add each update to a dump."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np

from msprobe_core.record.building.builder import DumpBuilder
from msprobe_core.record.patching import patched
from msprobe_jax.marks import Marker, Note, by_path, note
from msprobe_jax.values import Event, Item, Value, events_in
from msprobe_jax.weights import WeightNames

_STEPS = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD", "add_decayed_weights": ""}
"""Those whose settings mean what PyTorch's do. Any other is judged by how the weights move."""
_CLIPPING = ("clip", "clip_by_global_norm")
_SETTINGS = ("learning_rate", "b1", "b2", "eps", "weight_decay", "momentum", "nesterov")
_NEAR = 0.5  # of their norm: an update moves the weights by less, and their gradients and moments lie further away


@contextmanager
def optax_steps(marker: Marker, watched: Callable[[Any], Any], created: Callable[[int], None]) -> Iterator[None]:
    """`watched` wraps a function that the program may call outside `jit`. `created` is told of each optimizer,
    with the number of calls that make one of its steps.
    """
    import optax

    def create(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        created(1)
        if name not in (*_STEPS, *_CLIPPING):
            return original(*args, **kwargs)
        transformation, given = original(*args, **kwargs), inspect.signature(original).bind(*args, **kwargs)
        given.apply_defaults()

        def update(updates: Any, state: Any, params: Any = None, **more: Any) -> Any:
            result = transformation.update(updates, state, params, **more)
            if marker.is_marking and name in _CLIPPING:
                note("clipping", norm={0: optax.tree.norm(updates)} if name == "clip_by_global_norm" else {})
            elif marker.is_marking:
                _note_step(name, given.arguments, updates, state, params, result[0])
            return result

        return transformation._replace(update=watched(update))

    def apply(original: Callable[..., Any], params: Any, updates: Any) -> Any:
        after = original(params, updates)
        if marker.is_marking:
            note("update", weights=by_path(params), updates=by_path(updates), after=by_path(after))
        return after

    def accumulate(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        calls = inspect.signature(original).bind(*args, **kwargs).arguments["every_k_schedule"]
        created(calls if isinstance(calls, int) else 1)

    with ExitStack() as undo:
        undo.enter_context(patched(optax.MultiSteps, "__init__", accumulate))
        aliases = [
            name for name, made in vars(optax).items() if inspect.getmodule(made) is inspect.getmodule(optax.sgd)
        ]
        for name in {*_STEPS, *_CLIPPING, "chain", *aliases}:
            undo.enter_context(patched(optax, name, partial(create, name)))
        undo.enter_context(patched(optax, "apply_updates", watched(apply)))
        yield


def _note_step(name: str, given: dict[str, Any], gradients: Any, state: Any, params: Any, updates: Any) -> None:
    settings = {key: given[key] for key in _SETTINGS if given.get(key) is not None}
    traced = {key: settings.pop(key) for key, value in list(settings.items()) if isinstance(value, jax.Array)}
    traced.pop("learning_rate", None)  # a rate that was computed in float32 is not exact enough to object to
    counts = [leaf for path, leaf in by_path(state).items() if path[-1] == "count" and not leaf.ndim]
    spared = set()
    if (mask := given.get("mask")) is not None:
        flags = jax.tree.leaves(jax.tree.broadcast(mask(params) if callable(mask) else mask, gradients))
        spared = {path for path, flag in zip(by_path(gradients), flags) if not flag}
    sections: dict[str, Any] = {
        "gradients": by_path(gradients),
        "updates": by_path(updates),
        "count": dict(enumerate(counts[-1:])),
    }
    note("optimizer" if _STEPS[name] else "decay", (_STEPS[name], settings, spared), settings=traced, **sections)


def _settings(step: Event, path: Any) -> dict[str, Any]:
    _, given, spared = step.note.facts
    settings = {**given, **{key: float(str(np.asarray(value.array))) for key, value in step.values["settings"].items()}}
    for key in (key for key in list(settings) if callable(settings[key])):
        with jax.enable_x64(True):  # as PyTorch's schedulers compute
            settings[key] = float(settings[key](np.int64(step.values["count"][0].array)))
    if "b1" in settings:
        settings["betas"] = settings.pop("b1"), settings.pop("b2")
    if "learning_rate" in settings:
        settings["lr"] = settings.pop("learning_rate")
    if path in spared:
        settings["weight_decay"] = 0.0
    return settings


def _makers(items: list[Item], kind: str) -> dict[Value, tuple[Event, Any]]:
    return {value: (step, path) for step in events_in(items, kind) for path, value in step.values["updates"].items()}


def add_update(dump: DumpBuilder, names: WeightNames, update: Event, items: list[Item], frozen: set[Value]) -> None:
    """An optimizer's settings count only if its result is applied as it is."""
    steps, decays = _makers(items, "optimizer"), _makers(items, "decay")
    frames: dict[Any, tuple[dict[str, Any], ...]] = defaultdict(lambda: ({}, {}, {}))
    for path, weight in update.values["weights"].items():
        if (whole := weight.origin[0]) in frozen:
            continue
        optimizer, settings, gradient = None, {}, None
        if (applied := update.values["updates"].get(path)) in steps:
            step, key = steps[applied]
            optimizer, settings, gradient = step.note.facts[0], _settings(step, key), step.values["gradients"][key]
            if optimizer != "AdamW" and gradient in decays:  # PyTorch's Adam and SGD add the decay themselves
                step, key = decays[gradient]
                settings, gradient = settings | _settings(step, key), step.values["gradients"][key]
        before, gradients, after = frames[optimizer, tuple(settings.items())]
        for part in {part.indices: part for part in reversed(names.parts(whole))}.values():
            before[part.name] = names.shown_part(whole, part)
            after[part.name] = part.taken_from(update.values["after"][path].array)
            if gradient is not None:
                gradients[part.name] = part.taken_from(gradient.array)
    largest_first = sorted(frames.items(), key=lambda frame: -sum(weight.size for weight in frame[1][0].values()))
    for (optimizer, own), (before, gradients, after) in largest_first:
        dump.add_update(optimizer, before, gradients, after, update.source, settings=dict(own))


def frozen_weights(items: list[Item]) -> set[Value]:
    """JAX gives them gradients, and optax drops those. In PyTorch they have none."""
    steps, frozen, is_training = _makers(items, "optimizer"), set(), False
    for update in events_in(items, "update"):
        for path, applied in update.values["updates"].items():
            if applied in steps or np.asarray(applied.array).any():
                is_training = True
            else:
                frozen.add(update.values["weights"][path].origin[0])
    return frozen if is_training else set()


def with_returned_weights(items: list[Item], outputs: list[Value]) -> list[Item]:
    """An update ends in the weights that the function returns. Without optax, those are all that shows it."""
    updates, passes = events_in(items, "update"), events_in(items, "gradients")
    if len(updates) == 1 and not set(updates[0].section("after")) <= set(outputs):
        updates[0].values["after"] = _nearest(updates[0].values["after"], outputs) or updates[0].values["after"]
    elif passes and not updates:
        weights = passes[0].values["weights"]
        after = _nearest(weights, [value if value.is_late else Value() for value in outputs])
        if after is not None:
            sections = {"weights": weights, "updates": {}, "after": after}
            return [*items, Event(Note("update", {}), sections, passes[-1].source)]
    return items


def _nearest(weights: dict[Any, Value], outputs: list[Value]) -> dict[Any, Value] | None:
    """The run of outputs that has the shapes of the weights, and values near to theirs."""
    arrays = [np.asarray(value.array, np.float32) for value in weights.values()]
    shapes = [getattr(value.array, "shape", None) for value in outputs]
    best, least = None, _NEAR**2 * sum(float(np.square(array).sum()) for array in arrays)
    for start in range(len(outputs)):
        run = outputs[start : start + len(arrays)]
        if shapes[start : start + len(arrays)] == [array.shape for array in arrays]:
            distance = sum(
                float(np.square(np.asarray(new.array, np.float32) - old).sum()) for new, old in zip(run, arrays)
            )
            if distance < least:
                best, least = dict(zip(weights, run)), distance
    return best
