"""What follows from the name of an API, and so is the same for all its calls."""

from dataclasses import dataclass

from msprobe_core.ops.choices import PICKING, choice_of
from msprobe_core.ops.names import kernel_name, normal_name
from msprobe_core.ops.traits import Trait, traits_of

_PRODUCTS = Trait.PRODUCTS | Trait.MATRIX_PRODUCT | Trait.CONVOLUTION | Trait.ATTENTION | Trait.RECURRENT
_CONSTRUCTORS = frozenset(("tensor", "astensor", "newtensor", "asarray", "longtensor", "inttensor"))


@dataclass(frozen=True, slots=True)
class ApiFacts:
    label: str
    """How its records' names begin, such as `Functional.linear`."""
    communicates: bool
    chooses: bool
    """Whether its records have margins."""
    picks: bool
    """Whether it can take one number from each row of logits."""
    allocates: bool
    """Whether its outputs are memory that holds no values yet."""
    multiplies: bool
    """Whether autocast would run it in low precision."""
    is_compiled: bool
    """Whether it is a region of compiled code."""
    takes_data: bool
    """Whether it makes a tensor of its argument, which may be a list of token ids."""


def facts_of(prefix: str, name: str) -> ApiFacts:
    allocates = Trait.UNINITIALISED in traits_of(name)
    return ApiFacts(
        label=f"{prefix}.{name}",
        communicates=prefix.endswith("Distributed"),
        chooses=choice_of(name) is not None,
        picks=normal_name(name) in PICKING,
        allocates=allocates,
        multiplies=bool(traits_of(name) & _PRODUCTS),
        is_compiled=prefix in ("Compiled", "Jit"),
        takes_data=kernel_name(name) in _CONSTRUCTORS,
    )
