"""Give the arguments of `compare_models` to the inputs of a file."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from msprobe_core.errors import MsprobeError
from msprobe_core.numerics.dtypes import Array, is_float
from msprobe_onnx.execution import Values


def feeds_for(wanted: list[Any], inputs: Any) -> Values:
    """`wanted` describes a session's inputs. An argument that the file does not take was fixed when it was exported."""
    names = [argument.name for argument in wanted]
    if isinstance(inputs, Mapping):
        given = _by_name(names, inputs)
    else:
        given = dict(zip(names, _arrays(inputs)))
    for argument in wanted:
        if argument.name.startswith("past") and argument.name not in given and given:
            given[argument.name] = _empty_cache(argument.shape, len(next(iter(given.values()))))
    if missing := [name for name in names if name not in given]:
        raise MsprobeError(
            f"`inputs` has nothing for the file's input {missing[0]!r}. Give a tuple in the order {', '.join(names)},"
            " or a dict with these keys. If the other model takes them otherwise, make its call with `call=`."
        )
    return {argument.name: _converted(given[argument.name], argument) for argument in wanted}


def _by_name(names: list[str], inputs: Mapping[str, Any]) -> Values:
    given = {name: inputs[name] for name in names if inputs.get(name) is not None}
    spare = []
    for key in inputs.keys() - given.keys():
        # A keyword with several tensors is several inputs, such as `past_key_values.0.key`.
        parts = [name for name in names if name.startswith(key) and name not in given]
        arrays = list(_arrays(inputs[key]))
        if len(parts) == len(arrays):
            given.update(zip(parts, arrays))
        else:
            spare += arrays
    if len(names) == len(spare) == 1 and not given:
        return {names[0]: spare[0]}
    return given


def _arrays(value: Any) -> Iterator[Array]:
    """In containers and in objects, such as a cache."""
    if hasattr(value, "__array__"):
        yield np.asarray(value)
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays(item)
    elif hasattr(value, "__dict__") and not callable(value):
        yield from _arrays(vars(value))


def _empty_cache(shape: list[Any], batch: int) -> Array:
    sizes = [size if isinstance(size, int) else 0 for size in shape]
    if 0 in sizes:
        sizes[sizes.index(0)] = batch if sizes.count(0) > 1 else 0
    return np.zeros(sizes)


def _converted(value: Any, argument: Any) -> Any:
    """To the input's dtype, unless that would change whole numbers."""
    kind = argument.type.removeprefix("tensor(").removesuffix(")").upper()
    if kind not in TensorProto.DataType.keys():  # noqa: SIM118
        return value
    array = np.asarray(value)
    converted = array.astype(helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(kind)))
    if not is_float(converted.dtype.name) and not np.array_equal(converted, array):
        raise MsprobeError(f"The file takes {argument.name!r} as {converted.dtype}, which cannot hold what was given.")
    return converted
