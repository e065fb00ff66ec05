"""Where the optimizers of Megatron and DeepSpeed keep the master copy of each of a model's parameters.

They wrap one of PyTorch's optimizers, and give it copies, shards or flat concatenations of the parameters. They are
recognised by the names of their classes, so that neither package is imported and their forks are recognised too.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch


class Master(NamedTuple):
    parameter: Any
    holder: Any
    """The tensor that the inner optimizer updates."""
    span: slice | None = None
    """The parameter's elements in a flat `holder` that it shares with others."""

    def part_of(self, tensor: Any) -> Any:
        """Its part of the holder, or of the holder's gradient or state; in the parameter's shape if it is all of it."""
        shape = getattr(self.parameter, "ds_shape", self.parameter.shape)
        part = tensor if self.span is None else tensor.detach()[self.span]
        return part.detach().view(shape) if part.shape != shape and part.numel() == math.prod(shape) else part


def masters_of(wrapper: Any) -> list[Master]:
    """This rank's. Empty for any other object."""
    names = {base.__name__ for base in type(wrapper).__mro__}
    return next((list(find(wrapper)) for name, find in _FINDERS.items() if name in names), [])


def _paired(parameters: Any, holders: Any) -> Iterator[Master]:
    return (Master(*pair) for groups in zip(parameters, holders) for pair in zip(*groups) if pair[1] is not None)


def _megatron(wrapper: Any) -> Iterator[Master]:
    return _paired(wrapper.float16_groups, wrapper.fp32_from_float16_groups)


def _megatron_shards(wrapper: Any) -> Iterator[Master]:
    """`model_param_group_index_map` counts in the order of the buffers, which is not that of the optimizer's groups."""
    if not hasattr(wrapper, "model_fp32_groups"):  # it has no parameters, or Megatron's FSDP shards them
        return
    held = {id(tensor) for group in wrapper.optimizer.param_groups for tensor in group["params"]}
    yield from _paired(wrapper.model_fp32_groups, wrapper.shard_fp32_groups)
    for shards in (wrapper.shard_fp32_from_float16_groups, wrapper.shard_float16_groups):
        yield from (master for master in _paired(wrapper.model_float16_groups, shards) if id(master.holder) in held)


def _deepspeed_copies(wrapper: Any) -> Iterator[Master]:
    return _paired(wrapper.fp16_groups, wrapper.fp32_groups)


def _deepspeed_flat_copies(wrapper: Any) -> Iterator[Master]:
    for parameters, flat in zip(wrapper.fp16_groups, wrapper.fp32_groups_flat):
        start = 0
        for parameter in parameters:
            yield Master(parameter, flat, slice(start, start := start + parameter.numel()))


def _fragments(groups: Any, partitions: Any) -> Iterator[Master]:
    for parameters, flat in zip(groups, partitions):
        for parameter in parameters:
            if (mapping := getattr(parameter, "_hp_mapping", None)) is not None:
                place = mapping.hp_fragment_address
                yield Master(parameter, flat, slice(place.start, place.start + place.numel))


def _zero_3(wrapper: Any) -> Iterator[Master]:
    """Each rank has an equal part of every parameter, and the last ones pad theirs."""
    for parameters, flat in zip(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat):
        for parameter in parameters:
            _, start, length = wrapper.grad_position[wrapper.get_param_id(parameter)]
            rank = torch.distributed.get_rank(parameter.ds_process_group)
            unpadded = min(length, parameter.ds_numel - length * rank)
            if unpadded > 0:
                yield Master(parameter, flat, slice(start, start + unpadded))


_FINDERS = {
    "DistributedOptimizer": _megatron_shards,
    "Float16OptimizerWithFloat16Params": _megatron,
    "FP16_UnfusedOptimizer": _deepspeed_copies,
    "FP16_Optimizer": _deepspeed_flat_copies,
    "DeepSpeedZeroOptimizer": lambda wrapper: _fragments(wrapper.bit16_groups, wrapper.single_partition_of_fp32_groups),
    "BF16_Optimizer": lambda wrapper: _fragments(wrapper.bf16_groups, wrapper.fp32_groups_flat_partition),
    "DeepSpeedZeroOptimizer_Stage3": _zero_3,
}
