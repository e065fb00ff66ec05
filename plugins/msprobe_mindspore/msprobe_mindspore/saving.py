"""Save tensors by name through MindSpore's own ops, which an Ascend can also run inside a compiled graph."""

from typing import Any

from mindspore import Tensor, get_context, int32, ops

_steps_on_cpu = [0]  # MindSpore counts them only on an Ascend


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
    _steps_on_cpu[0] += 1
    if get_context("device_target") == "Ascend":  # as an op, so that it takes its turn among the queued ones
        ops.primitive._run_op(ops.TensorDump(), "TensorDump", ("<tensordump-update-step>", Tensor([1], int32)))


def _path(save_dir: str, name: str) -> str:
    folder = "{step}" if get_context("device_target") == "Ascend" else "step" + str(_steps_on_cpu[0])
    return save_dir + "/" + folder + "/{rank}/" + name
