"""The kinds of fault, the modules that each fits, and the drawing of one."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F
from transformers.activations import ACT2CLS

from benchmarks.trials.planting import IN_GRADIENT, IN_OUTPUT, corrupted_weight, is_float_tensor, noisy_kernel

_ACTIVATIONS = (nn.GELU, *(entry[0] if isinstance(entry, tuple) else entry for entry in ACT2CLS.values()))
_SIZES = {"float32": (1e-3, 1e-2, 0.1, 0.5), "bfloat16": (0.1, 0.25, 0.5, 1.0)}


class Kind(NamedTuple):
    plant: Callable
    fits: Callable
    """Takes a module and its output, which is None if the module is never called or returns no floats."""
    size: float | None = None
    """Drawn, if it is None."""
    is_in_weight: bool = False


class Fault(NamedTuple):
    kind: str
    place: str
    size: float

    def __str__(self):
        return f"{self.kind}{'' if KINDS[self.kind].size else f' by {self.size:g}'} in {self.place}"

    def plant(self, model):
        KINDS[self.kind].plant(model.get_submodule(self.place), self.size)

    def modules_to_blame(self, model):
        """A tied weight has several owners."""
        if not KINDS[self.kind].is_in_weight:
            return [self.place]
        weight = _weight(model.get_submodule(self.place))
        return [path for path, module in model.named_modules() if any(weight is own for own in _own(module))]


def _own(module):
    return module.parameters(recurse=False)


def _weight(module):
    return next(_own(module), None)


def _transposed_weight(module, _):
    weight = _weight(module).data
    weight.copy_(weight.T.clone())


def _has_square_weight(module, _):
    weight = _weight(module)
    return weight is not None and weight.ndim == 2 and weight.shape[0] == weight.shape[1]


def _setting(module):
    return next((name for name, value in vars(module).items() if isinstance(value, float) and value), None)


def _other_setting(module, _):
    value = getattr(module, _setting(module))
    setattr(module, _setting(module), 1e-3 if value < 1e-4 else 1.5 * value)


def _other_activation(module, _):
    probe = torch.linspace(-2, 2, 9)
    module.forward = F.gelu if torch.allclose(module(probe), F.silu(probe)) else F.silu


def _has_rows(_, output):
    return output is not None and output.ndim > 1


def _has_gradient(module, output):
    return _has_rows(module, output) and output.requires_grad


KINDS = {
    **{name: Kind(plant, _has_rows) for name, plant in IN_OUTPUT.items()},
    **{name: Kind(plant, _has_gradient) for name, plant in IN_GRADIENT.items()},
    "noisy_kernel": Kind(noisy_kernel, lambda module, _: isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d)),
    "corrupted_weight": Kind(corrupted_weight, lambda module, _: _weight(module) is not None, is_in_weight=True),
    "transposed_weight": Kind(_transposed_weight, _has_square_weight, size=1, is_in_weight=True),
    "other_setting": Kind(_other_setting, lambda module, _: _setting(module), size=1),
    "other_activation": Kind(_other_activation, lambda module, _: isinstance(module, _ACTIVATIONS), size=1),
}


def watch_outputs(model):
    """The first floating-point tensor that each module returns, once the model has run."""
    outputs = {}

    def note(module, _, output):
        parts = (
            output.values() if isinstance(output, dict) else output if isinstance(output, tuple | list) else [output]
        )
        outputs[module] = next(filter(is_float_tensor, parts), None)

    for module in model.modules():
        module.register_forward_hook(note)
    return outputs


def places_for_faults(model, outputs):
    """`{kind: {class: paths}}`, for the kinds that fit somewhere below the root."""
    places = defaultdict(lambda: defaultdict(list))
    for path, module in model.named_modules():
        for name, kind in KINDS.items():
            if path and kind.fits(module, outputs.get(module)):
                places[name][type(module)].append(path)
    return places


def draw_fault(draw, places, dtype):
    """The class is drawn before the module, or most faults would be in linear layers."""
    kind = draw.choice(list(places))
    place = draw.choice(draw.choice(list(places[kind].values())))
    return Fault(kind, place, KINDS[kind].size or draw.choice(_SIZES[dtype]))
