"""The dotted paths of modules and weights, as everything that pairs them by name reads them."""

import re

INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
"""A place in a list of modules, as in `layers.3.norm`."""
WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_backbone")
"""What DDP, `torch.compile`, FSDP, activation checkpointing and MindSpore's `WithLossCell` add to a path."""

_WRAPPER = re.compile(rf"(?<![^.])({'|'.join(WRAPPERS)})(\.|$)")


def without_wrappers(path: str) -> str:
    return _WRAPPER.sub("", path).rstrip(".")


def prefixes(path: str) -> list[str]:
    """`a.b`, `a`, and the empty path."""
    parts = path.split(".") if path else []
    return [".".join(parts[:length]) for length in range(len(parts), -1, -1)]
