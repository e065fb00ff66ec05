"""Access to DeepSpeed's optimizers, which update float32 copies of the parameters, or one part of a flat copy."""

from collections.abc import Mapping
from typing import Any

from msprobe_torch.monitor.optimizers import TorchAccess
from msprobe_torch.training.master_weights import masters_of

_MOMENTS = frozenset(("exp_avg", "exp_avg_sq", "momentum_buffer"))


class CopyAccess(TorchAccess):
    """Half precision without ZeRO. Each rank has a copy of every parameter, or one flat copy of each group."""

    CLASSES = frozenset(("FP16_UnfusedOptimizer", "FP16_Optimizer"))

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._masters = {id(master.parameter): master for master in masters_of(optimizer)}

    def state(self, parameter: Any) -> Mapping[str, Any]:
        if (master := self._masters.get(id(parameter))) is None:
            return {}
        state = self.optimizer.optimizer.state.get(master.holder, {})
        return {**state, **{key: master.part_of(state[key]) for key in _MOMENTS if state.get(key) is not None}}

    def groups(self) -> Mapping[int, Mapping[str, Any]]:
        pairs = zip(self.optimizer.fp16_groups, self.optimizer.optimizer.param_groups)
        return {id(parameter): group for parameters, group in pairs for parameter in parameters}

    def master(self, parameter: Any) -> Any | None:
        master = self._masters.get(id(parameter))
        return parameter if master is None else master.part_of(master.holder)


class FragmentAccess(CopyAccess):
    """Stages 1 and 2, and the bfloat16 optimizer. `_hp_mapping` links a parameter to this rank's fragment of it."""

    CLASSES = frozenset(("DeepSpeedZeroOptimizer", "BF16_Optimizer"))

    def gradient(self, parameter: Any) -> Any | None:
        mapping = getattr(parameter, "_hp_mapping", None)
        if mapping is None:
            return None
        gradient, place = mapping.get_lp_grad_fragment(parameter._index_in_param_group), mapping.lp_fragment_address
        is_whole = gradient.numel() == parameter.numel()
        return gradient.reshape(-1).narrow(0, place.start, place.numel) if is_whole else gradient

    def groups(self) -> Mapping[int, Mapping[str, Any]]:
        halves = getattr(self.optimizer, "bit16_groups", None) or self.optimizer.bf16_groups
        pairs = zip(halves, self.optimizer.optimizer.param_groups)
        return {id(parameter): group for parameters, group in pairs for parameter in parameters}

    def master(self, parameter: Any) -> Any | None:
        mapping = getattr(parameter, "_hp_mapping", parameter)
        return getattr(mapping, "hp_fragment", mapping)

    def is_replicated(self, parameter: Any) -> bool:
        return False


class Stage3Access(TorchAccess):
    """Each rank has an equal part of every parameter, and between uses the parameter itself is empty."""

    CLASSES = frozenset(("DeepSpeedZeroOptimizer_Stage3",))

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._subgroups = {id(held): index for index, group in enumerate(optimizer.fp16_groups) for held in group}

    def gradient(self, parameter: Any) -> Any | None:
        return self.optimizer.get_local_fp32_grad_for_param(parameter) if id(parameter) in self._subgroups else None

    def state(self, parameter: Any) -> Mapping[str, Any]:
        if id(parameter) not in self._subgroups:
            return {}
        flat = self.optimizer.fp32_partitioned_groups_flat[self._subgroups[id(parameter)]]
        state = self.optimizer.optimizer.state.get(flat, {})
        moments = state.keys() & _MOMENTS
        return {**state, **{key: self.optimizer.get_local_fp32_param(parameter, key) for key in moments}}

    def groups(self) -> Mapping[int, Mapping[str, Any]]:
        groups, group_of = self.optimizer.optimizer.param_groups, self.optimizer.sub_group_to_group_id
        return {key: groups[group_of[index]] for key, index in self._subgroups.items()}

    def weight(self, parameter: Any) -> Any:
        return getattr(parameter, "ds_tensor", parameter)

    def master(self, parameter: Any) -> Any | None:
        held = id(parameter) in self._subgroups
        return self.optimizer.get_local_fp32_param(parameter) if held else self.weight(parameter)

    def is_replicated(self, parameter: Any) -> bool:
        return False
