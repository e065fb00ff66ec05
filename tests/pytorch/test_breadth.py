"""A seeded sample of PyTorch's own OpInfo and ModuleInfo cases. MSPROBE_BREADTH=1 runs the first case of them all."""

import os
import random
import shutil
from contextlib import nullcontext

import pytest
import torch
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.filterwarnings("ignore")


def sample(entries, size):
    usable = [
        entry for entry in entries if torch.float32 in entry.supported_dtypes("cpu") and "empty" not in entry.name
    ]
    return usable if os.environ.get("MSPROBE_BREADTH") else random.Random(0).sample(usable, size)


def outcome(case, around):
    """The outputs, the gradients and the random state; or the type of the error."""
    torch.manual_seed(0)
    model, call, inputs = case()
    try:
        with around(model):
            outputs = [leaf for leaf in tree_leaves(call()) if isinstance(leaf, torch.Tensor)]
            real = [torch.view_as_real(o.resolve_conj()) if o.is_complex() else o for o in outputs if o.requires_grad]
            if real:
                sum(output.to_dense().sum() for output in real).backward()
    except Exception as error:
        return type(error)
    gradients = [leaf.grad for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor) and leaf.is_leaf]
    return outputs, gradients, torch.get_rng_state()


def check(run, name, case):
    """Whether any values were compared: a case may raise on both sides, or return no tensor."""
    plain, ours = outcome(case, nullcontext), outcome(case, run.step)
    if isinstance(plain, type):
        assert ours is plain, name
        return False
    torch.testing.assert_close(ours, plain, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{name}: {text}")
    recorded = [
        leaf.entry["Norm"] for call in run.dump().calls for leaf in call.tensors("output") if leaf.entry["Norm"]
    ]
    shutil.rmtree(run.path)
    for output in ours[0][:1]:
        if norm := output.detach().to_dense().to(torch.complex128).abs().norm().nan_to_num(0, 0).item():
            assert any(found == pytest.approx(norm, rel=1e-6) for found in recorded), name
    return bool(ours[0])


def assert_enough(compared, share):
    missed = [name for name, done in compared.items() if not done]
    print(f"{len(compared) - len(missed)} of {len(compared)} compared. Not compared: {missed}")
    assert len(compared) - len(missed) >= share * len(compared), missed


def test_operators(recording):
    from torch.testing._internal.common_methods_invocations import op_db

    run, compared = recording(), {}
    for op in sample(op_db, 80):

        def case(op=op):
            given = next(iter(op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd)))
            return None, lambda: op(given.input, *given.args, **given.kwargs), (given.input, given.args)

        compared[op.full_name] = check(run, op.name, case)
    assert_enough(compared, 0.9)


def test_modules(recording):
    from torch.testing._internal.common_modules import module_db

    run, compared = recording(), {}
    for info in sample(module_db, 30):

        def case(info=info):
            options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True, "training": True}
            given = info.module_inputs_func(info, **options)[0]
            module = info.module_cls(*given.constructor_input.args, **given.constructor_input.kwargs)
            args, kwargs = given.forward_input.args, given.forward_input.kwargs
            return module, lambda: module(*args, **kwargs), (args, list(module.parameters()))

        compared[info.formatted_name] = check(run, info.name, case)
    assert_enough(compared, 0.9)
