"""Programs that a recorder may disturb. Each builds a model, and returns it with a function that runs it."""

import copy
import dataclasses
import io
import pickle
import threading
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.functional import gelu
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from tests.pytorch.models import Lambda

PROGRAMS = {}


def program(*expected):
    """`expected` names records that the program must leave."""
    return lambda build: PROGRAMS.setdefault(build.__name__, (build, expected)) and build


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.3), nn.Linear(4, 4))


def trained(model, *shape):
    def run():
        x = torch.randn(*shape or (3, 4), requires_grad=True)
        output = model(x)
        output.square().sum().backward()
        return output, x.grad

    return model, run


@program("Module.act.ReLU.backward.0", "Tensor.__iadd__.0.backward", "Tensor.__setitem__.0.backward")
def in_place():
    def forward(self, x):
        y = self.act(self.a(x)) * 1
        y += x
        y[0] = x[1]
        y[:, :2].mul_(2)
        return y

    return trained(Lambda(forward, a=nn.Linear(4, 4), act=nn.ReLU(inplace=True)), 2, 3, 4)


@program("Functional.gelu.0.backward", "Functional.gelu.1.backward")
def imported_early():
    return trained(Lambda(lambda self, x: gelu(x) + (F.gelu(x) if gelu is F.gelu else 0)))


@program("Module.c.Linear.backward.0")
def three_consumers():
    def forward(self, x):
        y = x.exp()
        return self.a(y) * self.b(y) + self.c(y)

    return trained(Lambda(forward, **{name: nn.Linear(4, 4) for name in "abc"}), 64, 4)


@dataclasses.dataclass
class Output:
    hidden: torch.Tensor
    extras: dict


@program("Module.inner.Lambda.backward.0")
def dataclass_output():
    made = []

    def inner(self, x):
        made.append(Output(x.sin(), {"cos": x.cos(), "nothing": None}))
        return made[-1]

    def outer(self, x):
        output = self.inner(x=x)
        assert output is made.pop()
        return output.hidden * output.extras["cos"]

    return trained(Lambda(outer, inner=Lambda(inner)))


@program("Module.Embedding.parameters_grad.0", "Torch._sparse_mm.0.forward", "Tensor.conj.0.forward")
def odd_tensors():
    model = nn.Embedding(9, 4, sparse=True)

    def run():
        model(torch.tensor([1, 1, 5])).sum().backward()
        x = torch.randn(4, 4)
        nested = [torch.nested.nested_tensor([x[:1], x], layout=layout) for layout in (torch.strided, torch.jagged)]
        huge = torch.sparse_coo_tensor([[0], [1]], [2.0], (10**6, 10**6))
        conjugated = torch.randn(3, dtype=torch.complex64).conj()
        return (
            torch.sparse.mm(x.to_sparse_csr(), x),
            [(tensor * 2).unbind() for tensor in nested],
            (huge * 2).coalesce().values(),
            x.to(torch.float8_e4m3fn).float(),
            x.to_mkldnn().to_dense(),
            torch.quantize_per_tensor(x, 0.1, 0, torch.qint8).dequantize(),
            (conjugated * 2, conjugated.imag + 1, conjugated.is_conj(), conjugated.sum()),
            (torch.ones(2, device="meta") + 1).shape,
            torch.empty(0, 3).sum(0),
            x.view(torch.float4_e2m1fn_x2).view(torch.uint8),
        )

    return model, run


@program("Module.0.Linear.forward.0", "Tensor.sin.0.forward")
def transforms():
    model = mlp().eval()

    def loss(weights, x):
        return torch.func.functional_call(model, weights, x).sin().sum()

    def run():
        weights, x = dict(model.named_parameters()), torch.randn(3, 4)
        return (
            torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(weights, x),
            torch.func.jvp(model, (x,), (x,)),
            torch.func.hessian(partial(loss, weights))(x[0]),
            torch.func.functionalize(lambda y: y.clone().add_(1))(x),
            torch.autograd.functional.jacobian(model, x[0], vectorize=True),
        )

    return model, run


@program("Torch._transformer_encoder_layer_fwd.0.forward", "Torch._native_multi_head_attention.0.forward")
def attention_fast_paths():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()

    @torch.no_grad()
    def run():
        x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
        return model(x, src_key_padding_mask=padding), model.layers[0].self_attn(x, x, x)

    return model, run


@program("Module.0.Linear.forward.0")
def copies():
    model = mlp().eval()

    def run():
        x, saved = torch.randn(3, 4), io.BytesIO()
        before = model(x)
        twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        torch.save(model, saved)
        for twin in twins:
            nn.init.zeros_(twin[0].weight)
        return before, [twin(x) for twin in twins], b"msprobe" in saved.getvalue(), sorted(vars(model[0].weight))

    return model, run


@program("Module.3.Linear.backward.0", "Functional.linear.1.backward")
def threads():
    model, train = trained(mlp())

    def run():
        results = []
        thread = threading.Thread(target=lambda: results.append(train()))
        thread.start()
        thread.join()
        return results[0]

    return model, run


@program("Module.0.Linear.forward.1")
def loader_workers():
    model = mlp()

    def run():
        batches = torch.utils.data.DataLoader(torch.randn(4, 4), 2, shuffle=True, num_workers=1)
        return [model(batch) for batch in batches]

    return model, run


@program("Module.0.Linear.backward.1")
def exceptions():
    model, train = trained(mlp())

    def run():
        try:
            model(torch.randn(3, 5))
        except RuntimeError as error:
            return str(error), torch.ones(1).__add__("text"), torch.ones(1).__rmul__(None), train()

    return model, run


@program("Module.0.Linear.forward.0")
def torchscript():
    model = mlp().eval()

    @torch.jit.optimized_execution(False)  # it would optimise the second run with the profile of the first
    def run():
        x = torch.randn(3, 4)
        attention = torch.jit.script(nn.MultiheadAttention(4, 2).eval())
        traced = torch.jit.trace(model, x, check_trace=False)
        scripted = torch.jit.script(model)
        return model(x), scripted(x), traced(x), len(list(traced.inlined_graph.nodes())), attention(x, x, x)

    return model, run


@program("Module.0.Linear.forward.0")
def symbolic_tracing():
    model = mlp().eval()

    def run():
        x, traced = torch.randn(3, 4), torch.fx.symbolic_trace(model)
        return traced.code, traced(x), model(x)

    return model, run


@program("Module.0.Linear.backward.0", "Module.0.Linear.backward.1")
def double_backward():
    model = mlp()

    def run():
        x = torch.randn(3, 4, requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
        return slope, x.grad

    return model, run


@program("Functional.linear.3.backward")
def autocast():
    layers = mlp()
    return trained(Lambda(torch.autocast("cpu")(lambda self, x: self.layers(self.layers(x)).float()), layers=layers))


@program("Module.layers.3.Linear.backward.3")
def checkpoints():
    keep_products = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])

    def forward(self, x):
        x = checkpoint(self.layers, x, use_reentrant=False, context_fn=keep_products)
        x = checkpoint(self.layers, x, use_reentrant=False)
        return checkpoint(self.layers, x, use_reentrant=True)

    return trained(Lambda(forward, layers=mlp()), 2, 3, 4)


@program("Functional.linear.0.backward")
def other_modes():
    model, train = trained(mlp(), 2, 3, 4)

    def run():
        with torch.device("meta"):
            device = torch.ones(1).device.type
        with FlopCounterMode(display=False) as counter:
            result = train()
        with torch.inference_mode():
            return device, counter.get_total_flops(), result, model(torch.randn(3, 4))

    return model, run


class Tagged(torch.Tensor):
    seen = []

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.seen.append(func.__name__)
        return super().__torch_function__(func, types, args, kwargs)


@program("Functional.linear.0.forward")
def subclass():
    model = mlp()

    def run():
        Tagged.seen = []
        output = model(2 * torch.randn(3, 4).as_subclass(Tagged))
        return type(output).__name__, list(Tagged.seen), output.as_subclass(torch.Tensor)

    return model, run


@program("Functional.l1_loss.0.forward")
def arguments_that_modes_lose():
    def run():
        x, out = torch.randn(3, 3), torch.zeros(3, 3)
        torch.chain_matmul(x, x, x, out=out)
        return F.l1_loss(x, x.cos(), weight=x.abs()), out

    return mlp(), run


@program("Module.0.LazyLinear.forward.0", "Module.2.BatchNorm1d.backward.0", "Module.0.LazyLinear.parameters_grad.0")
def lazy_and_parametrised():
    return trained(
        nn.Sequential(nn.LazyLinear(4), nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4))
    )


@program("Module.0.Linear.backward.0")
def hooks_of_the_program():
    model = mlp()
    model[0].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 2,))
    model[3].register_forward_hook(lambda module, inputs, output: output + 1)
    model[3].weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return trained(model)


@program("Tensor.view.0.forward")
def freed_and_resized_storage():
    def run():
        whole = torch.randn(64)
        part = whole[8:]
        whole.untyped_storage().resize_(0)
        part = part.view(7, 8)
        whole.untyped_storage().resize_(256)
        return part.fill_(1), torch.ones(2).cos().resize_(4)[:2]

    return mlp(), run


@program("Torch._foreach_lerp_.0.forward", "Torch._fused_adamw_.0.forward")
def optimizers():
    model, train = trained(mlp())

    def run():
        for kind in ("foreach", "fused"):
            train()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            torch.optim.AdamW(model.parameters(), **{kind: True}).step()
        return torch.optim.LBFGS(model.parameters(), max_iter=2).step(lambda: train()[0].sum().item())

    return model, run
