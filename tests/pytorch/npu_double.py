"""A stand-in for torch_npu: an `npu` device whose values live on the host, and a few of its fused ops.

Importing this module registers the device for good, so import it only in a process of its own. It tests the handling
of a device, not an NPU's numerics. `syncs` lists each copy to the host, for which a real device would have to wait,
and `operations` each op that is not a view, with the bytes of its results.
"""

import sys
from types import ModuleType, SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("npu")
torch.autograd.set_multithreading_enabled(False)  # the device's autograd thread can abort the process at exit

aten = torch.ops.aten
ND, NZ = 2, 29
syncs = []
operations = []
state = SimpleNamespace(stream="default", capturing=False)
waits = []
"""The streams that were waited for; `device` for all of them."""
driver_calls = []
"""The calls of `torch_npu.npu`, such as `set_dump`, with their arguments."""


class NpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, device="npu:0", **layout)
        tensor.host, tensor.format = host, ND
        return tensor

    is_cuda = True  # as after torch_npu's transfer_to_npu

    def __repr__(self):
        return f"NpuTensor({self.host!r})"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        given = {}

        def unwrap(tensor):
            on_device = isinstance(tensor, cls)
            if not on_device and tensor.dim() and func not in (aten.copy_.default, aten.index.Tensor):
                raise RuntimeError(f"{func}: expected all tensors on npu:0, but found one on cpu")
            host = tensor.host if on_device else tensor
            given[id(host)] = tensor
            return host

        host_args, host_kwargs = tree_map_only(torch.Tensor, unwrap, (args, dict(kwargs or {})))
        target = host_kwargs.get("device")
        if target is not None:
            host_kwargs["device"] = torch.device("cpu")
        to_host = target is not None and target.type == "cpu"
        copied_out = func is aten.copy_.default and not isinstance(args[0], cls)
        if to_host or copied_out or {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            syncs.append(str(func))
        with torch._C.DisableTorchFunction():  # a device's kernels are not Python's to see
            result = func(*host_args, **host_kwargs)
            if not func.is_view:
                operations.append((func, sum(t.nbytes for t in tree_leaves(result) if isinstance(t, torch.Tensor))))
            if to_host:
                return result
            return tree_map_only(torch.Tensor, lambda host: given[id(host)] if id(host) in given else cls(host), result)


def _format_cast(tensor, stored_as):
    """NZ stores a matrix as tiles of 16 columns, and every op here sees it as it is stored."""
    rows, columns = tensor.shape
    tiles = (rows, -1, 16) if stored_as == NZ else (-1, rows, 16)
    result = NpuTensor(tensor.host.view(tiles).transpose(0, 1).reshape(rows, columns))
    result.format = stored_as
    return result


class _Event:
    def record(self, stream):
        self.stream = stream

    def synchronize(self):
        waits.append(self.stream)


def _empty(size, dtype=None, **_):
    with torch._C.DisableTorchFunction():
        return NpuTensor(torch.empty(size, dtype=dtype))


def _empty_strided(size, stride, dtype=None, **_):
    with torch._C.DisableTorchFunction():
        return NpuTensor(torch.empty_strided(size, stride, dtype=dtype))


_factories = torch.library.Library("aten", "IMPL")
_factories.impl("empty.memory_format", _empty, "PrivateUse1")
_factories.impl("empty_strided", _empty_strided, "PrivateUse1")

torch_npu = sys.modules["torch_npu"] = ModuleType("torch_npu")
torch_npu.__version__ = "0+double"
torch_npu.npu = SimpleNamespace(matmul=SimpleNamespace(allow_hf32=False))
for _name in ("init_dump", "set_dump", "finalize_dump", "synchronize", "manual_seed_all"):
    setattr(torch_npu.npu, _name, lambda *args, name=_name: driver_calls.append((name, *args)))
torch_npu.npu.is_available = lambda: True
torch_npu.get_npu_format, torch_npu.npu_format_cast = lambda tensor: tensor.format, _format_cast
torch.npu.Event, torch.npu.current_stream = _Event, lambda device=None: state.stream
torch.npu.synchronize = lambda device=None: waits.append("device")
torch.npu.get_rng_state = lambda device=None: torch.get_rng_state()
torch.npu.set_rng_state = lambda saved, device=None: torch.set_rng_state(saved)
torch.npu.is_current_stream_capturing = lambda: state.capturing

_ops = torch.library.Library("npu", "FRAGMENT")


def define(schema):
    """Decorates the body of an op, which becomes `torch.ops.npu.NAME` and `torch_npu.NAME`."""

    def register(body):
        name = schema.partition("(")[0]
        _ops.define(schema)
        _ops.impl(name, body, "CompositeImplicitAutograd")
        setattr(torch_npu, name, getattr(torch.ops.npu, name))
        return body

    return register


@define("npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def _rms_norm(x, gamma, epsilon=1e-6):
    rstd = torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
    return x * rstd * gamma, rstd


@define("npu_swiglu(Tensor self, int dim=-1) -> Tensor")
def _swiglu(x, dim=-1):
    gate, up = x.chunk(2, dim)
    return gate * torch.sigmoid(gate) * up
