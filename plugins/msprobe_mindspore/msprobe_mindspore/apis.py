"""Which of MindSpore's calls are recorded, under which names."""

import inspect
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from types import FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any

import mindspore as ms
from mindspore import mint, ops
from mindspore.ops import functional_overload
from mindspore.ops.auto_generate import pyboost_inner_prim

from msprobe_core.record.backend import Api, Args, Kwargs, Observer
from msprobe_core.record.calls.arguments import plain_settings, signature_of
from msprobe_core.record.patching import subclasses
from msprobe_mindspore import collectives
from msprobe_mindspore.cells import primitive_settings
from msprobe_mindspore.patches import PatchSet

_NAMESPACES = {"Functional": ops, "Mint": mint, "MintFunctional": mint.nn.functional}
_OPERATORS = re.compile(
    r"__([ri]?(add|sub|mul|matmul|truediv|floordiv|mod|pow|and|or|xor)|eq|ne|[lg][te]|neg|pos|abs|invert|[gs]etitem)__"
)
_VIEW_PROPERTIES = ("T", "mT", "H", "mH")
# Calls that compute no tensor: they ask about one, convert it to Python, manage its memory, or make other functions.
_QUERIES = frozenset(
    """allclose asnumpy assign_value_cpp backward constexpr data_ptr data_sync depend dim dtype element_size
    flush_from_cache grad hooks init_data item itemset jvp ms_kernel ndimension nelement numel numpy offload
    offload_file_path pin_memory print_ rank register_hook requires_grad_ retain_grad shape size storage storage_offset
    stride tensordump to_dlpack tolist untyped_storage value vjp vmap wait_pipeline""".split()
)
_QUERY_PATTERN = re.compile(r"is_|set_|get_|.*_register$|make_|scalar_|(is|has)(constant|type)")
_SILENT_PRIMITIVES = re.compile(
    r"Shape|TensorShape|DType|Rank|Size|Depend|Partial|Print|IsInstance|IsSubClass|Is(Constant|.*Unknown)|typeof"
    r"|TensorTo(Tuple|List|Scalar)|Scalar(?!To).*|Sequence.*|(Tuple|List)(?!ToTensor|ToArray).*|Make.*|.*Summary"
    r"|TensorDump|HookBackward|CellBackwardHook|InsertGradientOf|DumpGradient|Generator|DtypeToEnum"
)
_CASTS = ("cast", "Cast")


def is_query(name: str) -> bool:
    return name in _QUERIES or bool(_QUERY_PATTERN.match(name))


class MindSporeFunction:
    """Reports the calls of one function or method."""

    def __init__(self, prefix: str, name: str, function: Any) -> None:
        self._prefix, self._name, self._function = prefix, name, function

    @cached_property
    def api(self) -> Api:
        return Api(self._prefix, self._name, *signature_of(self._function), in_place=self._name == "__setitem__")

    def __call__(self, observer: Observer, original: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        return observer.call_api(self.api, original, args, kwargs)


class Cast(MindSporeFunction):
    def __call__(self, observer: Observer, original: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if _changes_nothing(args):
            return original(*args, **kwargs)
        return observer.call_api(self.api, original, args, kwargs)


class _Kernel(MindSporeFunction):
    def __call__(self, observer: Observer, original: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        return observer.call_api(self.api, MethodType(original, args[0]), args[1:], kwargs)


class Primitives:
    """Reports the calls of primitives, with the arguments that each was made with as its defaults."""

    def __init__(self) -> None:
        self._arguments: dict[type, tuple[tuple[str, ...], dict[str, Any]] | None] = {}

    def __call__(self, observer: Observer, original: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        primitive, operands = args[0], args[1:]
        kind = type(primitive)
        name = kind.__name__
        if kind not in self._arguments:
            self._arguments[kind] = _primitive_arguments(primitive)
        known = self._arguments[kind]
        if known is None or (name in _CASTS and _changes_nothing(operands)):
            return original(*args, **kwargs)
        api = Api("Primitive", name, known[0], {**known[1], **plain_settings(primitive_settings(primitive))})
        if collectives.is_collective(primitive):
            return collectives.call_primitive(observer, api, MethodType(original, primitive), primitive, operands)
        return observer.call_api(api, MethodType(original, primitive), operands, kwargs)


def add_functions(patches: PatchSet) -> None:
    for prefix, namespace in _NAMESPACES.items():
        for name, function in public_functions(namespace):
            patches.add(namespace, name, (Cast if name in _CASTS else MindSporeFunction)(prefix, name, function))
    add_methods(patches)
    collectives.add_functions(patches)


def add_methods(patches: PatchSet) -> None:
    for name, method in tensor_methods():
        patches.add(ms.Tensor, name, MindSporeFunction("Tensor", name, method))
    # A function that was imported by name before recording began escapes its patch. Most then call a primitive; the
    # rest call one of these two kinds of objects.
    for name, instance in list(vars(functional_overload).items()):
        if match := re.fullmatch(r"_(\w+)_instance", name):
            patches.add(functional_overload, name, MindSporeFunction("Mint", match[1], instance))
    for name, kind in vars(pyboost_inner_prim).items():
        if match := re.fullmatch(r"_Pyboost(\w+)Prim", name):
            patches.add(kind, "__call__", _Kernel("Primitive", match[1], MethodType(kind.__call__, kind)))


def add_primitives(patches: PatchSet, report: Primitives) -> None:
    """Most classes have a `__call__` of their own, and a program may add classes at any time."""
    for kind in subclasses(ops.Primitive):
        if "__call__" in kind.__dict__ and not _is_constexpr(kind):
            patches.add(kind, "__call__", report)


def tensor_methods() -> Iterator[tuple[str, Any]]:
    for name in dir(ms.Tensor):
        method = inspect.getattr_static(ms.Tensor, name)
        is_op = _OPERATORS.fullmatch(name) or (name[0] != "_" and not is_query(name))
        if name in _VIEW_PROPERTIES or (is_op and isinstance(method, FunctionType | MethodDescriptorType)):
            yield name, getattr(method, "fget", method)


def public_functions(namespace: ModuleType) -> Iterator[tuple[str, Any]]:
    for name, value in list(vars(namespace).items()):
        if isinstance(value, FunctionType) and name[0] != "_" and not is_query(name):
            yield name, value


def _primitive_arguments(primitive: Any) -> tuple[tuple[str, ...], dict[str, Any]] | None:
    """None for a primitive that is not recorded."""
    kind = type(primitive)
    if _is_constexpr(kind) or _SILENT_PRIMITIVES.fullmatch(kind.__name__) or kind is ops.Primitive:
        return None
    names, defaults = signature_of(kind.__call__)
    return names[1:] or tuple(primitive.attrs.get("input_names", ())), defaults


def _is_constexpr(kind: type) -> bool:
    """MindSpore wraps plain Python functions, such as its argument checks, in primitives."""
    return kind.__module__ == ops.Primitive.__module__ and "<locals>" in kind.__qualname__


def _changes_nothing(args: Args) -> bool:
    """Such a cast returns its input."""
    return len(args) == 2 and isinstance(args[0], ms.Tensor) and args[0].dtype is args[1]
