"""`seed_all`: make two runs draw the same random numbers."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from typing import Any

import mindspore as ms
from mindspore import mint, nn, ops

from msprobe_core.record import dropout
from msprobe_core.record.detection import is_mindtorch
from msprobe_core.record.patching import patched
from msprobe_core.record.seeding import reseeding, reseeding_host, seed_host

_DROPOUT_FUNCTIONS = ("dropout", "dropout1d", "dropout2d", "dropout3d")
_MINDTORCH_FUNCTIONALS = ("msadapter.nn.functional", "torch.nn.functional")
_DRAWS = ("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "normal", "bernoulli", "multinomial")
_GIVEN_RATE = "_msprobe_given_rate"  # the attribute of a dropout primitive that was made to keep everything
_changes = ExitStack()  # of the last call; they last as long as its seeds do


def seed_all(seed: int = 1234, mode: bool = False, rm_dropout: bool = False, is_enhanced: bool = False) -> None:
    """Seed Python, NumPy and MindSpore. A later call replaces this one's dropout and reseeding.

    `mode` selects deterministic kernels, and `rm_dropout` turns dropout off. `is_enhanced` starts each random call of
    Python, NumPy and MindSpore from the seed.
    """
    seed_host(seed, mode, rm_dropout=rm_dropout, is_enhanced=is_enhanced)
    _changes.close()
    seed_generators(int(seed))
    if mode:
        ms.set_deterministic(True)
    if rm_dropout:
        _changes.enter_context(without_dropout())
    if is_enhanced:
        _changes.enter_context(reseeding_host(seed))
        for namespace in (mint, ops):
            _changes.enter_context(reseeding(namespace, _DRAWS, partial(seed_generators, int(seed))))


def seed_generators(seed: int) -> None:
    ms.set_seed(seed)
    ms.manual_seed(seed)


@contextmanager
def without_dropout() -> Iterator[None]:
    """The replacements are plain functions and not wrappers, since the compiler has to parse them."""
    namespaces: list[Any] = [ops, mint.nn.functional]
    if is_mindtorch():
        namespaces += filter(None, map(sys.modules.get, _MINDTORCH_FUNCTIONALS))
    replacements: list[tuple[Any, str, Any]] = [
        *((space, name, _no_dropout) for space in namespaces for name in _DROPOUT_FUNCTIONS if hasattr(space, name)),
        (nn.Dropout, "construct", _pass_on_either),
        (nn.Dropout1d, "construct", _pass_on_prob),
        *((layer, "construct", _pass_on_keep_prob) for layer in (nn.Dropout2d, nn.Dropout3d)),
        *((layer, "construct", _pass_on_p) for layer in (mint.nn.Dropout, mint.nn.Dropout2d)),
        (ops.Dropout, "__init__", partialmethod(_keep_all, ops.Dropout.__init__)),
    ]
    with dropout.removal(), patched(ops.Dropout, "__call__", _note_given_rate), ExitStack() as undo:
        for owner, name, _ in replacements:
            undo.callback(setattr, owner, name, getattr(owner, name))
        for replacement in replacements:
            setattr(*replacement)
        yield


def random_functions() -> list[tuple[str, Any, Iterable[str]]]:
    return [("mindspore", ms, ("set_seed", "manual_seed")), ("mint", mint, _DRAWS), ("ops", ops, _DRAWS)]


def _keep_all(primitive: Any, initialise: Any, keep_prob: float = 0.5, *seeds: int, **named_seeds: int) -> None:
    """Attention layers and programs make the primitive themselves."""
    initialise(primitive, 1.0, *seeds, **named_seeds)
    vars(primitive)[_GIVEN_RATE] = 1 - keep_prob


def _note_given_rate(original: Callable[..., Any], primitive: Any, /, *args: Any, **kwargs: Any) -> Any:
    dropout.note_removed(vars(primitive).get(_GIVEN_RATE, 0.0))
    return original(primitive, *args, **kwargs)


def _no_dropout(input: Any, p: float = 0.5, training: bool = True, inplace: Any = None, seed: Any = None) -> Any:
    if training:
        dropout.note_removed(p)
    return input


# Each kind of layer keeps its rate under another name.


def _pass_on_p(self: Any, x: Any) -> Any:
    return _no_dropout(x, self.p, self.training)


def _pass_on_prob(self: Any, x: Any) -> Any:
    return _no_dropout(x, self.prob, self.training)


def _pass_on_keep_prob(self: Any, x: Any) -> Any:
    return _no_dropout(x, 1 - self.keep_prob, self.training)


def _pass_on_either(self: Any, x: Any) -> Any:
    return _pass_on_keep_prob(self, x) if self.p is None else _pass_on_p(self, x)
