"""The part of `seed_all` that no framework owns: its arguments, Python, NumPy and the environment."""

import os
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from msprobe_core.errors import MsprobeError
from msprobe_core.record.patching import patched

# For its collectives, its matrix products, and the overlap of the two. Other devices do not read them.
_DETERMINISTIC_ASCEND = {
    "HCCL_DETERMINISTIC": "true",
    "LCCL_DETERMINISTIC": "1",
    "CLOSE_MATMUL_K_SHIFT": "1",
    "ATB_LLM_LCOC_ENABLE": "0",
}


def seed_host(seed: int, mode: bool, **switches: bool) -> None:
    """Check the arguments of `seed_all`, then seed Python and NumPy. `mode` asks for deterministic collectives."""
    if not isinstance(seed, int | np.integer) or isinstance(seed, bool) or not 0 <= seed < 2**32:
        raise MsprobeError(f"seed_all: the seed must be a whole number from 0 to 2**32 - 1, not {seed!r}.")
    for name, value in {"mode": mode, **switches}.items():
        if not isinstance(value, bool):
            raise MsprobeError(f"seed_all: {name} must be True or False, not {value!r}.")
    random.seed(int(seed))
    np.random.seed(seed)
    os.environ["PYTHONHASHSEED"] = str(seed)  # reaches only the processes started from here on
    if mode:
        os.environ.update(_DETERMINISTIC_ASCEND)


@contextmanager
def reseeding(owner: Any, names: Iterable[str], reseed: Callable[[], Any]) -> Iterator[None]:
    """Call `reseed` after each of these functions, so that no draw depends on how many came before it."""

    def draw(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            reseed()

    with ExitStack() as patches:
        for name in names:
            patches.enter_context(patched(owner, name, draw))
        yield


@contextmanager
def reseeding_host(seed: int) -> Iterator[None]:
    """`reseeding` for the global generators of Python and NumPy."""
    with (
        reseeding(random, sampling_functions(random, random.Random), partial(random.seed, int(seed))),
        reseeding(np.random, sampling_functions(np.random, np.random.RandomState), partial(np.random.seed, seed)),
    ):
        yield


def sampling_functions(module: Any, generator: type) -> list[str]:
    """The functions of `module` that are methods of its global generator, and do not manage its state."""
    methods = [name for name in module.__all__ if hasattr(generator, name)]
    return [name for name in methods if name != "seed" and not name.endswith("state")]
