"""What a backend provides: access to its tensors and its autograd graph, and a way to observe its calls."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from msprobe_core.dump.entries import Entry
from msprobe_core.errors import MsprobeError
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.sampling import sample_of
from msprobe_core.numerics.summary import Detail, Summary, summarise
from msprobe_core.quantisation.layers import Affine
from msprobe_core.record.calls.api_facts import ApiFacts, facts_of
from msprobe_core.record.experiments import Experiments
from msprobe_core.record.quantised.replica import Replica

if TYPE_CHECKING:
    from msprobe_core.record.config import Config

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Api:
    """One recordable function. Its records are named `{prefix}.{name}.{n}.forward`."""

    prefix: str
    name: str
    arg_names: tuple[str, ...] = ()
    """The names of its positional arguments, as far as they are known."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The plain default values of its arguments."""
    container: bool = False
    """Whether the calls inside it are recorded too, as for a custom autograd function."""
    receives: tuple[str, ...] = ()
    """The arguments that are only written to, such as a collective's buffer: what they hold before is not recorded."""
    in_place: bool = False
    """Whether it writes to its first argument, which stands for the output if it returns nothing."""
    at_every_level: bool = False
    """Whether it has a record at level L0 too, as compiled code that stands for modules has."""

    @cached_property
    def facts(self) -> ApiFacts:
        return facts_of(self.prefix, self.name)


@dataclass(frozen=True)
class PreHookedCall:
    """The `func` for a module with forward pre-hooks. They may gather its weights, so those are read after them."""

    func: Callable[..., Any]
    register_pre_hook: Callable[[Callable[..., None]], Any]
    """Adds a last hook, which is called with the module first. Returns an object whose `remove` takes it off."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)


class Weight(NamedTuple):
    """A tensor that an optimizer updates."""

    value: Any
    gradient: Any | None
    stands_for: Any
    """The model's parameter: `value` itself, or the one that `value` is a master copy or a shard of."""
    state: Mapping[str, Any] | None = None
    """The tensors that the optimizer keeps for it, such as its moments, by name. None if they are not known."""


class WeightGroup(NamedTuple):
    settings: Mapping[str, Any]
    weights: Sequence[Weight]


class Update(NamedTuple):
    """What an optimizer's step is given."""

    groups: Sequence[WeightGroup]
    grad_scale: Any = None
    """A number or a tensor of one, if the gradients still carry a loss scale."""
    overflowed: Any = None
    """A number or a tensor of one. Unless it is 0, the step will change nothing."""


class Observer(Protocol):
    """What a hook manager reports to. Each `call_` method runs `func(*args, **kwargs)` and returns its result."""

    def call_module(self, module: Any, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any: ...

    def call_api(
        self,
        api: Api,
        func: Callable[..., Any],
        args: Args,
        kwargs: Kwargs,
        written: tuple[Args, Kwargs] | None = None,
    ) -> Any:
        """`written` holds the arguments as the caller wrote them, where the framework has rearranged them."""

    def call_collective(
        self, api: Api, func: Callable[..., Any], args: Args, kwargs: Kwargs, notes: Entry
    ) -> tuple[Any, Callable[[Any], None]]:
        """Also returns a function to call with the output once the communication has finished.

        `notes` go into the record: `group_ranks`, and `peer` for a point-to-point call. A compiled region that is
        reported in this way has `computes_in` under autocast.
        """

    def optimizer_step(self, optimizer: Any) -> AbstractContextManager[None]:
        """Entered for the length of an optimizer's step."""

    def optimizer_closure(self) -> AbstractContextManager[None]:
        """Entered inside a step, while the optimizer has the model compute its gradients."""

    def loss_scaled(self, scale: Any) -> None:
        """The loss was multiplied by `scale`, a number or a tensor of one."""

    def loss_scale_updated(self) -> None:
        """A scaler has ended a step of training, whether or not it let the optimizer run."""

    def backward_pass(self) -> AbstractContextManager[None]:
        """Entered on the thread that waits for a backward pass, which the framework may run on threads of its own."""

    def dropout_removed(self, rate: float) -> None:
        """A dropout that is switched off would have run at this rate."""

    def region(self, name: str) -> AbstractContextManager[None]:
        """Marks the calls inside it, for example as `clip_grad`."""


class PassiveObserver:
    """An observer that runs each call and does nothing else. Derive from it to watch some of them."""

    def call_module(self, module: Any, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        return func(*args, **kwargs)

    def call_api(self, api: Api, func: Callable[..., Any], args: Args, kwargs: Kwargs, written: Any = None) -> Any:
        return func(*args, **kwargs)

    def call_collective(
        self, api: Api, func: Callable[..., Any], args: Args, kwargs: Kwargs, notes: Entry
    ) -> tuple[Any, Callable[[Any], None]]:
        return self.call_api(api, func, args, kwargs), lambda output: None

    def optimizer_step(self, optimizer: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def optimizer_closure(self) -> AbstractContextManager[None]:
        return nullcontext()

    def loss_scaled(self, scale: Any) -> None:
        return

    def loss_scale_updated(self) -> None:
        return

    def backward_pass(self) -> AbstractContextManager[None]:
        return nullcontext()

    def dropout_removed(self, rate: float) -> None:
        return

    def region(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()


class Tensors(ABC):
    """Reads one framework's tensors, without changing them."""

    type: Any
    """The class, or tuple of classes, of the framework's tensors."""
    file_suffix = ".npy"

    @abstractmethod
    def describe(self, tensor: Any) -> Entry:
        """A new entry with `type`, `dtype` and `shape`, and whatever else needs no look at the values."""

    @abstractmethod
    def to_numpy(self, tensor: Any) -> Array | None:
        """The values on the host in their own dtype, or None if there are none. It may share memory with `tensor`."""

    def summarise(self, tensor: Any) -> Summary | Any | None:
        """The tensor's summary, or None if it has no values. An accelerator may return a token for `fetch` instead."""
        return self._summarise_on_host(tensor, Detail.NONE)

    def summarise_sample(self, tensor: Any) -> Summary | Any | None:
        """`summarise` for the part that `sample_of` takes."""
        array = self.to_numpy(tensor)
        return None if array is None or not array.size else summarise(sample_of(array))

    def fetch(self, tokens: Sequence[Any]) -> list[Summary]:
        """Turn tokens into summaries, with one wait for the device."""
        raise NotImplementedError

    def can_fetch(self) -> bool:
        """False while a wait for the device would disturb the program, as during the capture of a graph."""
        return True

    def read(self, tensor: Any) -> tuple[Entry, Summary | Any | None]:
        """`describe` and `summarise`, for a backend that is faster at both together.

        The description may be shared, and is not changed. A token must equal no other.
        """
        return self.describe(tensor), self.summarise(tensor)

    def read_in_detail(self, tensor: Any, detail: Detail) -> tuple[Entry, Summary | Any | None]:
        """`read`, with the sketch or the values that `detail` asks for in the summary.

        Here they come from `to_numpy`, and so are left out where that would mean waiting for an accelerator.
        """
        if type(self).read is Tensors.read and type(self).summarise is Tensors.summarise:
            return self.describe(tensor), self._summarise_on_host(tensor, detail)
        description, summary = self.read(tensor)
        if type(summary) is Summary:
            summary = self._summarise_on_host(tensor, detail) or summary
        return description, summary

    def describe_other(self, value: Any) -> Entry | None:
        """An entry for one of the framework's own non-tensor values, such as a dtype or a device."""
        return None

    def _summarise_on_host(self, tensor: Any, detail: Detail) -> Summary | None:
        array = self.to_numpy(tensor)
        return None if array is None or not array.size else summarise(array, detail)


class Edge(NamedTuple):
    """Where a tensor's gradient arrives in the autograd graph."""

    key: Hashable
    """What `Autograd.key` gives for the node."""
    slot: int
    node: Any
    """None for a leaf, whose node outlives the call and must not be hooked."""
    shape: Any = None
    """The tensor's shape, where the gradient at this edge has another."""


class Autograd(ABC):
    """A graph whose nodes have `next_functions`, `register_prehook` and `register_hook`, as PyTorch's do."""

    @abstractmethod
    def mark(self) -> Any:
        """The present moment, for `is_older`; None if gradients are not being tracked now."""

    @abstractmethod
    def edges(self, tensor: Any) -> Sequence[Edge]:
        """The edges that carry the tensor's gradient, its own first; empty if it needs none."""

    @abstractmethod
    def key(self, node: Any) -> Hashable:
        """What identifies a node."""

    @abstractmethod
    def is_older(self, node: Any, mark: Any) -> bool:
        """Whether the node is a leaf or existed at `mark`, so that a walk through a call stops there."""

    @abstractmethod
    def add(self, a: Any, b: Any) -> Any:
        """The sum of two gradients, as a new tensor outside the graph."""

    def reshape(self, gradient: Any, shape: Any) -> Any:
        """The gradient in the `shape` of an edge, outside the graph."""
        return gradient.reshape(shape)

    @abstractmethod
    def watch_parameter(self, parameter: Any, callback: Callable[[Any], None]) -> Callable[[], None] | None:
        """Call back with each gradient of a parameter. Returns a function that ends this; None if it is frozen."""

    def watch_idle_parameter(self, parameter: Any, callback: Callable[[Any], None]) -> Callable[[], None] | None:
        """`watch_parameter` while its module is not running, when it may be a shard or an empty placeholder."""
        return self.watch_parameter(parameter, callback)

    def held_gradient(self, parameter: Any, gradient: Any) -> Any | None:
        """What the parameter holds from earlier backward passes, if `gradient` is about to be added to that."""
        return None

    def older_than_module(self, mark: Any, inputs: Iterable[Hashable]) -> Callable[[Any, Any], bool]:
        """`is_older` for the walk through one module call, which may have used other threads.

        `inputs` are the keys of its inputs' edges.
        """
        return self.is_older

    def hook_node(self, node: Any, hook: Callable[..., None]) -> None:
        """After the node has run, call `hook` with a gradient or None for each of its `next_functions`."""
        node.register_hook(hook)

    def after_backward(self, callback: Callable[[], None]) -> None:
        """Call back when the running backward pass ends, if the framework can."""
        return

    def reused_cast(self, node: Any) -> Edge | None:
        """If `node` may be a cast of a leaf that several calls share, the leaf's edge. Its `shape` is for `reshape`."""
        return None

    def backward_pass(self) -> Hashable:
        """What tells the running backward pass from all others, so that one `after_backward` serves all its records."""
        return object()

    def in_backward(self) -> bool:
        """Whether a backward pass is running on this thread, so that a forward call is a recomputation or a hook's."""
        return False


class HookManager(ABC):
    """Observes one framework. Creating one changes nothing in the framework."""

    framework: str
    module_prefix = "Module"
    data_packages: tuple[str, ...] = ()
    """Those that load data. The calls that they make, and the processes that they start, begin no step."""
    optimizer_takes_gradients = False
    """Whether gradients are the arguments of an optimizer's call, and no parameter holds one."""
    mixes_devices = False
    """Whether one process can run an op on the processor as well as on its accelerator."""
    tensors: Tensors
    autograd: Autograd | None = None
    experiments: Experiments | None = None

    @abstractmethod
    def observe(self, observer: Observer, apis: bool) -> AbstractContextManager[None]:
        """Report module calls and optimizer steps, and API calls if `apis`. Leaving the context undoes everything."""

    def observe_early(self, observer: Observer) -> AbstractContextManager[None]:
        """`observe` with APIs, in a way that is safe while the program imports its code and builds its models."""
        return self.observe(observer, apis=True)

    @abstractmethod
    def is_module(self, value: Any) -> bool: ...

    @abstractmethod
    def children(self, module: Any) -> Iterable[tuple[str, Any]]:
        """The direct submodules, by name."""

    @abstractmethod
    def parameters(self, module: Any) -> Mapping[str, Any]:
        """The module's own parameters, by name."""

    def unwrap(self, module: Any) -> Any:
        """The module that a wrapper, such as a compiler's, stands for. The wrapper has no part in any path."""
        return module

    def buffers(self, module: Any) -> Mapping[str, Any]:
        """The module's own state that is not trained, by name."""
        return {}

    def settings(self, owner: Any) -> Mapping[str, Any]:
        """The attributes of a module or an optimizer. The core keeps the public ones that have plain values."""
        return vars(owner)

    def packs_weight(self, module: Any) -> bool:
        """Whether its weight is quantised in a form of the framework's own, which no plain tensor shows."""
        return False

    def unpacked_weight(self, module: Any) -> Affine | None:
        """What such a weight stands for, with the bias."""
        return None

    def replica(self, module: Any, example: Any) -> Replica | None:
        """A copy of a quantised layer that has been called with the tensor `example`; None if none can be run."""
        return None

    def pending_update(self, optimizer: Any) -> Update | None:
        """Asked as a step begins and after its closure; None until gradients exist."""
        return None

    def losses_reported_to(self, report: Callable[[Any], None]) -> AbstractContextManager[None]:
        """Call `report` with each tensor that the program takes gradients of. Without this, a trace has no loss."""
        return nullcontext()

    def may_train(self) -> bool:
        """False where a recording that begins now is of inference, so that no weight need be watched for a change."""
        return True

    def is_on_host(self, tensor: Any) -> bool:
        """Whether `to_numpy` needs no wait for an accelerator."""
        return True

    def is_plain(self, module: Any) -> bool:
        """Whether a call of the module runs only the framework's own code, which writes only through observed APIs.

        Such a module and the op inside it then share their readings of tensors.
        """
        return False

    def is_tracing(self) -> bool:
        """Whether a compiler is tracing the program, so that calls have no values and must see no recorder."""
        return False

    def shield(self) -> AbstractContextManager[Any]:
        """Hides the recorder's own work on tensors from the framework's hooks and the user's."""
        return nullcontext()

    def library_paths(self) -> tuple[str, ...]:
        """The folders of the framework and the backend: a source line lies outside them."""
        return ()

    def rank(self) -> int:
        return environment_rank()

    def environment(self) -> dict[str, Any]:
        """Versions, the device, and the flags that change numerical results. Nothing secret."""
        return {}

    def random_functions(self) -> list[tuple[str, Any, Iterable[str]]]:
        """The functions that draw random numbers or set a seed: a label, the module or class, and their names."""
        return []

    def initial_seed(self) -> int | None:
        """The seed of the framework's global generator, if it is known."""
        return None

    def devices(self) -> list[str]:
        return ["cpu"]

    def around_batches(self, around: Callable[..., Any]) -> AbstractContextManager[None]:
        """Route each fetch of a data loader through `around(fetch, *args)`, for `enable_dataloader`."""
        raise MsprobeError(f"The {self.framework} backend has no `enable_dataloader`. Call start() and step().")

    def kernel_dump(self, config: Config, folder: Path) -> AbstractContextManager[None]:
        """Drive the framework's own dump of kernels (level L2) for one step."""
        raise MsprobeError(f"The {self.framework} backend has no level L2. Use level L1 or mix.")


def has_launcher() -> bool:
    return bool({"RANK", "RANK_ID"} & os.environ.keys())


def environment_rank() -> int:
    """The rank that a launcher has given this process."""
    return int(os.environ.get("RANK") or os.environ.get("RANK_ID") or 0)


def count_ranks(hooks: HookManager) -> int:
    """How many ranks the job has, as far as the framework knows."""
    return int(hooks.environment().get("world_size", 1))
