"""The part of `seed_all` that no framework owns: its arguments, Python, NumPy and the environment."""

import os
import random

import numpy as np

from msprobe_core.errors import MsprobeError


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
        os.environ["HCCL_DETERMINISTIC"] = "true"
