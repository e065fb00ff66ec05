"""`msprobe run` on the ways in which people write a train step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx

import msprobe
from benchmarks.flax_ports.runs import recording

DRAW = np.random.default_rng(0)
X, Y = DRAW.standard_normal((2, 2, 6, 4), np.float32)
KERNELS, BIASES = DRAW.standard_normal((2, 4, 4), np.float32) / 2, DRAW.standard_normal((2, 4), np.float32)


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        return jnp.tanh(linen.Dense(4, name="fc")(x)), None


class Net(linen.Module):
    block: type = Block

    @linen.compact
    def __call__(self, x):
        stack = linen.scan(linen.remat(self.block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        return stack(name="blocks")(x, None)[0]


class StoppedBlock(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        hidden = linen.Dense(4, name="fc")(x)
        return jnp.tanh(0.9 * hidden + jax.lax.stop_gradient(0.1 * hidden)), None


def squared_error(params, x, y, block=Block):
    return ((Net(block).apply({"params": params}, x) - y) ** 2).mean()


def train(loss=squared_error, optimizer=lambda: optax.adam(1e-2)):
    params, tx = {"blocks": {"fc": {"kernel": jnp.array(KERNELS), "bias": jnp.array(BIASES)}}}, optimizer()

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, x, y):
        updates, state = tx.update(jax.grad(loss)(params, x, y), state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for x, y in zip(X, Y):
        params, state = step(params, state, x, y)
    return params


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original") / "dump"
    with recording(folder, "pytorch"):
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4), torch.nn.Tanh())
        for layer, kernel, bias in zip(model[::2], KERNELS, BIASES):
            layer.weight.data, layer.bias.data = torch.tensor(kernel.T.copy()), torch.tensor(bias)
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for x, y in zip(torch.tensor(X), torch.tensor(Y)):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
    return folder


@pytest.fixture
def compared(golden, tmp_path):
    def compare(program, level="mix"):
        with recording(tmp_path / "dump", level=level):
            compare.returned = program()
        return msprobe.compare(tmp_path / "dump", golden, workers=1)

    return compare


def test_a_scanned_step_with_donated_buffers_is_close_and_keeps_its_bits(compared):
    result = compared(train)
    assert result.verdict == "close", result
    jax.tree.map(np.testing.assert_array_equal, compared.returned, train())


def test_a_wrong_gradient_is_named_in_its_layer_of_the_scan(compared):
    cause = compared(lambda: train(lambda *args: squared_error(*args, StoppedBlock))).causes[0]
    assert (cause.module, cause.phase) == ("blocks.1", "backward")


def test_the_loss_is_compared_at_level_l0_too(compared):
    cause = compared(lambda: train(lambda *args: squared_error(*args) + 0.5), "L0").causes[0]
    assert (cause.module, cause.phase) == ("", "forward")


def test_a_traced_setting_of_the_optimizer_is_named(compared):
    result = compared(lambda: train(optimizer=lambda: optax.inject_hyperparams(optax.adam)(1e-2, b2=0.99)))
    assert "betas is [0.9, 0.99] here" in result.causes[0].message


def test_a_step_that_differs_from_its_recording_is_a_doubt(compared):
    shifts = iter([0.0, 1.0, 0.0, 1.0])  # the recorded pass comes first

    def loss(params, x, y):
        shift = jax.pure_callback(lambda: np.float32(next(shifts)), jax.ShapeDtypeStruct((), "float32"))
        return squared_error(params, x, y + shift)

    result = compared(lambda: train(loss))
    assert not result
    assert any("gave other results than the pass that was recorded" in doubt.message for doubt in result.doubts)


def test_modules_under_pmap_are_a_doubt(tmp_path):
    params = {"blocks": {"fc": {"kernel": KERNELS, "bias": BIASES}}}
    for name in ("target", "golden"):
        with recording(tmp_path / name):
            jax.pmap(squared_error, in_axes=(None, 0, 0))(params, X[:1], Y[:1])
    result = msprobe.compare(tmp_path / "target", tmp_path / "golden", workers=1)
    assert result.verdict == "inconclusive" and "inside shard_map cannot be seen" in result.doubts[0].message


def test_eager_nnx_that_is_entered_by_its_loss_is_close(compared):
    class Model(nnx.Module):
        def __init__(self):
            self.layers = nnx.List(nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for _ in KERNELS)
            for layer, kernel, bias in zip(self.layers, KERNELS, BIASES):
                layer.kernel[...], layer.bias[...] = kernel, bias

        def __call__(self, x):
            return jnp.tanh(self.layers[1](jnp.tanh(self.layers[0](x))))

        def loss(self, x, y):
            return ((self(x) - y) ** 2).mean()

    def program():
        model = Model()
        optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
        for x, y in zip(X, Y):
            optimizer.update(model, nnx.grad(Model.loss)(model, x, y))

    result = compared(program)
    assert result.verdict == "close", result


class Head(nnx.Module):
    """It reads the weights of a layer that it never calls."""

    def __init__(self, read=lambda kernel: kernel):
        self.fc, self.read = nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0)), read

    def __call__(self, x):
        return x @ self.read(self.fc.kernel[...])


def test_the_gradient_of_a_borrowed_weight_is_compared():
    assert msprobe.compare_models(Head(jax.lax.stop_gradient), Head(), X).causes[0].phase == "backward"


def test_the_default_gelu_and_a_kernel_that_is_not_transposed_are_named():
    original = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False), torch.nn.GELU())
    original[0].weight.data = torch.tensor(KERNELS[0])
    variables = {"params": {"layers_0": {"kernel": jnp.array(KERNELS[0])}}}
    ported = linen.Sequential([linen.Dense(4, use_bias=False), linen.gelu]).bind(variables)
    assert "PyTorch's weight.T" in str(msprobe.compare_models(ported, original, X))
    assert "tanh is the default of Flax" in str(msprobe.compare_models(ported, original, X, copy_weights=True))
    np.testing.assert_array_equal(variables["params"]["layers_0"]["kernel"], KERNELS[0].T)


class PaddedAttention(linen.Module):
    masks: bool

    @linen.compact
    def __call__(self, ids, mask):
        allowed = linen.make_attention_mask(mask, mask) if self.masks else None
        return linen.MultiHeadDotProductAttention(2, name="attention")(linen.Embed(9, 8)(ids), mask=allowed)


class PaddedOriginal(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(9, 8, padding_idx=0)
        self.attention = torch.nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, ids, mask):
        x = self.embed(ids)
        return self.attention(x, x, x, key_padding_mask=mask == 0, need_weights=False)[0]


def test_padded_positions_may_differ_and_a_missing_mask_may_not():
    torch.manual_seed(0)
    ids, original = np.array([[1, 2, 3, 4, 5], [6, 7, 8, 0, 0]]), PaddedOriginal()
    inputs = ids, np.sign(ids)
    variables = jax.tree.map(
        lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(PaddedAttention(True).init, jax.random.key(0), *inputs)
    )
    result = msprobe.compare_models(PaddedAttention(True).bind(variables), original, inputs, copy_weights=True)
    assert result.verdict == "close", result
    result = msprobe.compare_models(PaddedAttention(False).bind(variables), original, inputs)
    assert result.causes[0].module == "attention"


def test_an_unbound_module_is_refused_with_the_next_step():
    with pytest.raises(msprobe.MsprobeError, match=r"bind\(variables\)"):
        msprobe.compare_models(Net(), Net(), X)
