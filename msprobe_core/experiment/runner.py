"""What `compare_models` needs of a model that has no live modules, such as an exported graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from msprobe_core.errors import MsprobeError
from msprobe_core.numerics.dtypes import Array
from msprobe_core.record.building.builder import DumpBuilder


class ModuleOutput(NamedTuple):
    """One of the arrays that a module call gives."""

    path: str
    call: int
    """0 for the module's first call in a run."""
    place: int
    """Among the call's output arrays, in the order in which they were added."""


class Runner(ABC):
    """Each run starts from the same state, and has no dropout."""

    framework = "numpy"
    """Its name in dumps, which selects the vocabulary."""
    can_replace = True
    """False if `run` cannot take replacements. The list of causes is then not tested for being whole."""
    has_gradients = False
    """True if it defines `differentiate`."""

    @abstractmethod
    def run(self, inputs: Any, replacements: Mapping[ModuleOutput, Array], dump: DumpBuilder) -> Any:
        """Run the model, add its calls to `dump` with its own call last, and return its outputs.

        `inputs` is a tuple of positional arguments or a dictionary of keywords, with NumPy arrays for tensors.
        What reads an output that is in `replacements` is given that array instead.
        """

    def differentiate(self, gradients: list[Array | None], dump: DumpBuilder) -> None:
        """Add the backward pass of the last run. `gradients` has one for each array that it returned, in order."""
        raise NotImplementedError

    def use_call(self, call: Callable[..., Any]) -> None:
        """From now on, run the model as `call(model, *args, **kwargs)`."""
        raise MsprobeError("This model takes no `call`. Give it as a pair, with None in this model's place.")

    def weights(self) -> Mapping[str, Any]:
        """For `copy_weights`, after a run: all parameters and buffers, as the objects that the run gave to the dump.

        They are keyed like `blocks.0.fc.weight`.
        """
        raise MsprobeError("This model's weights cannot be copied. Leave out `copy_weights`.")

    def load(self, weights: Mapping[str, Array]) -> None:
        """Give the model new values for some of its `weights`."""
        raise NotImplementedError


@contextmanager
def naming_failures(role: str, advice: str) -> Iterator[None]:
    try:
        yield
    except MsprobeError:
        raise
    except Exception as error:
        raise MsprobeError(f"The {role} model failed ({type(error).__name__}: {error}). {advice}") from error
