"""Save tensors by name through MindSpore's own ops, which an Ascend can also run inside a compiled graph."""

from typing import Any

from mindspore import Tensor, _c_expression, ops


def save(save_dir: str, name: str, data: Any) -> None:
    """Write a tensor, or each of a container's, to `save_dir/step{n}/rank{r}/`."""
    if isinstance(data, Tensor):
        ops.tensordump(_path(save_dir, name), data)
    elif isinstance(data, (list, tuple)):
        for index, item in enumerate(data):
            save(save_dir, name + "." + str(index), item)
    elif isinstance(data, dict):
        for key, item in data.items():
            save(save_dir, name + "." + str(key), item)


def save_grad(save_dir: str, name: str, data: Any) -> Any:
    """Return the tensor `data`, to be used in its place. Its gradient is written under `{name}_grad`."""
    return ops.DumpGradient()(_path(save_dir, name + "_grad"), data, "out")


def step() -> None:
    """Begin the next step of `save` and `save_grad`."""
    _c_expression._dump_step(1)


def _path(save_dir: str, name: str) -> str:
    return save_dir + "/{step}/{rank}/" + name
