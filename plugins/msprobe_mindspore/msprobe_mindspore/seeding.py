"""Make two runs draw the same random numbers."""

import sys
from functools import partialmethod
from typing import Any

import mindspore as ms
from mindspore import mint, nn, ops

from msprobe_core.detection import is_mindtorch
from msprobe_core.record.seeding import seed_host

_DROPOUT_FUNCTIONS = ("dropout", "dropout1d", "dropout2d", "dropout3d")
_DROPOUT_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, mint.nn.Dropout, mint.nn.Dropout2d)
_MINDTORCH_FUNCTIONALS = ("msadapter.nn.functional", "torch.nn.functional")


def seed_all(seed: int = 1234, mode: bool = False, rm_dropout: bool = False, is_enhanced: bool = False) -> None:
    """Seed Python, NumPy and MindSpore. `mode` selects deterministic kernels; `rm_dropout` turns dropout off for good.

    `is_enhanced` is accepted so that a PyTorch script runs under MindTorch, and changes nothing.
    """
    seed_host(seed, mode, rm_dropout=rm_dropout, is_enhanced=is_enhanced)
    ms.set_seed(int(seed))
    ms.manual_seed(int(seed))
    if mode:
        ms.set_deterministic(True)
    if rm_dropout:
        _remove_dropout()


def _remove_dropout() -> None:
    # Plain functions and no wrappers, since the compiler has to parse them.
    namespaces: list[Any] = [ops, mint.nn.functional]
    if is_mindtorch():
        namespaces += filter(None, map(sys.modules.get, _MINDTORCH_FUNCTIONALS))
    for namespace in namespaces:
        for name in _DROPOUT_FUNCTIONS:
            if hasattr(namespace, name):
                setattr(namespace, name, _no_dropout)
    for layer in _DROPOUT_LAYERS:
        layer.construct = _pass_on
    ops.Dropout.__init__ = partialmethod(_keep_all, vars(ops.Dropout)["__init__"])


def _keep_all(primitive: Any, initialise: Any, keep_prob: float = 0.5, *seeds: int, **named_seeds: int) -> None:
    """Attention layers and programs make the primitive themselves."""
    initialise.__get__(primitive)(1.0, *seeds, **named_seeds)


def _no_dropout(input: Any, p: float = 0.5, training: bool = True, inplace: Any = None, seed: Any = None) -> Any:
    return input


def _pass_on(self: Any, x: Any) -> Any:
    return x
