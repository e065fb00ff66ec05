"""Each case is a program with some of its text replaced."""

from typing import NamedTuple


class Case(NamedTuple):
    program: str
    edits: tuple[str, ...] = ()
    """Old and new text, in turns."""
    module: str | None = None
    """A pattern for the module to blame. None for a healthy program."""
    phase: str = "forward"
    reason: str = ""
    golden: str = ""
    """The program to compare with, if that is not its PyTorch original."""


LINEN, NNX, CONV, PLAIN = "linen_transformer", "nnx_transformer", "linen_convnet", "plain_perceptron"
_LOOP = '        for layer in range(LAYERS):\n            x, _ = Block(train, name=f"blocks_{layer}")(x)\n'
_SCAN = """        rules = {"variable_axes": {"params": 0}, "split_rngs": {"params": True, "dropout": True}}
        x, _ = nn.scan(nn.remat(Block), length=LAYERS, **rules)(train, name="blocks")(x, None)
"""
_OWN_ATTENTION = 'Attention(name="attention")(LayerNorm(name="norm1")(x))'
_FLAX_ATTENTION = (
    'nn.MultiHeadDotProductAttention(HEADS, name="attention")'
    '(LayerNorm(name="norm1")(x), mask=nn.make_causal_mask(x[..., 0]))'
)
_LAYERS = "nn.Dense, nn.Embed, partial(nn.LayerNorm, epsilon=1e-5)"
_HALF = '(partial(kind, dtype="bfloat16") for kind in (nn.Dense, nn.Embed, partial(nn.LayerNorm, epsilon=1e-5)))'
_GELU = 'nn.gelu(Dense(3 * WIDTH, name="up")(LayerNorm(name="norm2")(x)), approximate=False)'
_ADAMW = "optax.adamw(rate, weight_decay=0.01, mask=decays)"
_PARTS = "optax.scale_by_adam(), optax.add_decayed_weights(0.01, decays), optax.scale_by_learning_rate(rate)"
_COPIED = 'jax.tree.map(jnp.array, variables["params"])\n'
_ADDED = "x = x + self.attention(self.norm1(x), mask=mask)"


def _custom_gradient(factor):
    """Defines `passed`, an identity whose gradient is multiplied."""
    rule = f"passed = jax.custom_vjp(lambda x: x)\npassed.defvjp(lambda x: (x, None), lambda _, g: ({factor} * g,))\n"
    return "class Block(", f"{rule}class Block("


def _changed_weight(path, change):
    weight = "params" + "".join(f"[{key!r}]" for key in path.split("."))
    return _COPIED, f"{_COPIED}    {weight} = {change.format(weight)}\n"


HEALTHY = {
    "linen": Case(LINEN),
    "linen_scanned": Case(LINEN, (_LOOP, _SCAN, _OWN_ATTENTION, _FLAX_ATTENTION)),
    "linen_bfloat16": Case(LINEN, (_LAYERS, _HALF)),
    "linen_optimizer_in_parts": Case(LINEN, (_ADAMW, _PARTS)),
    "linen_custom_vjp_and_cond": Case(
        LINEN,
        (*_custom_gradient(1), "(hidden))", "(jax.lax.cond(hidden.sum() < 1e9, passed, jnp.sin, hidden)))"),
    ),
    "nnx": Case(NNX),
    "nnx_against_linen": Case(NNX, golden=LINEN),
    "convnet": Case(CONV),
    "convnet_eager": Case(CONV, ("@jax.jit\ndef gradients", "def gradients", "@jax.jit\ndef update", "def update")),
    "plain": Case(PLAIN),
    "plain_against_plain": Case(PLAIN, ("x @ params[0]", "(2 * x) / 2 @ params[0]"), golden=PLAIN),
}

FAULTS = {
    "linen_default_epsilon": Case(
        LINEN, ('LayerNorm(name="norm2")', 'nn.LayerNorm(name="norm2")'), "blocks_0.norm2", reason="Flax's default"
    ),
    "linen_default_gelu": Case(LINEN, (", approximate=False", ""), "blocks_0", reason="default of Flax"),
    "linen_relu": Case(LINEN, (_GELU, _GELU.replace("gelu", "relu").replace(", approximate=False", "")), "blocks_0"),
    "linen_kernel_not_transposed": Case(
        LINEN, _changed_weight("blocks_1.attention.out.kernel", "{}.T"), "blocks_1.attention.out", reason=r"weight\.T"
    ),
    "linen_bias_not_loaded": Case(LINEN, _changed_weight("blocks_1.up.bias", "0 * {}"), "blocks_1.up"),
    "linen_no_scale": Case(LINEN, (" * q.shape[-1] ** -0.5", ""), "blocks_0.attention"),
    "linen_mask_shifted": Case(LINEN, ("bool))", "bool), 1)"), "blocks_0.attention"),
    "linen_softmax_axis": Case(LINEN, ("axis=-1", "axis=-2"), "blocks_0.attention"),
    "linen_positions_reversed": Case(LINEN, ("arange(ids.shape[1])", "arange(ids.shape[1])[::-1]"), ""),
    "linen_dropout_rate": Case(LINEN, ("Dropout(0.1", "Dropout(0.2"), "blocks_0.Dropout_0"),
    "linen_summed_loss": Case(
        LINEN, ("tokens[:, 1:]).mean()\n        return", "tokens[:, 1:]).sum()\n        return"), ""
    ),
    "linen_loss_offset": Case(LINEN, ("return loss, (", "return loss + 0.5, ("), ""),
    "linen_bfloat16_no_scale": Case(LINEN, (_LAYERS, _HALF, " * q.shape[-1] ** -0.5", ""), "blocks_0.attention"),
    "linen_stopped_keys": Case(
        LINEN, ('bhqk", q, k)', 'bhqk", q, jax.lax.stop_gradient(k))'), "blocks_1.attention", "backward"
    ),
    "linen_wrong_custom_vjp": Case(
        LINEN, (*_custom_gradient(0.9), "(hidden))", "(passed(hidden)))"), "blocks_1", "backward"
    ),
    "linen_stopped_head": Case(
        LINEN,
        (
            'embed.attend(LayerNorm(name="norm")(x))',
            'LayerNorm(name="norm")(x) @ jax.lax.stop_gradient(embed.embedding).T',
        ),
        "embed|",
        "backward",
    ),
    "linen_default_decay": Case(LINEN, ("weight_decay=0.01, ", ""), "embed", "optimizer", "optax's default"),
    "linen_decayed_biases": Case(LINEN, (", mask=decays", ""), "", "optimizer"),
    "linen_no_clipping": Case(LINEN, ("optax.clip_by_global_norm(0.5), ", ""), "", "optimizer"),
    "linen_warm_up_from_zero": Case(LINEN, ("1e-5, 3e-3, 299", "0.0, 3e-3, 300"), "", "optimizer"),
    "linen_update_dropped": Case(
        LINEN,
        ("return state.apply_gradients(grads=grads)", "state.apply_gradients(grads=grads)\n    return state"),
        "",
        "optimizer",
    ),
    "linen_parts_with_other_rate": Case(LINEN, (_ADAMW, _PARTS, "1e-5, 3e-3", "2e-5, 3e-3"), "", "optimizer"),
    "nnx_default_epsilon": Case(
        NNX,
        ("norm1 = nnx.LayerNorm(WIDTH, epsilon=1e-5", "norm1 = nnx.LayerNorm(WIDTH"),
        r"blocks\.0\.norm1",
        reason="Flax's default",
    ),
    "nnx_default_gelu": Case(NNX, (", approximate=False", ""), r"blocks\.0", reason="default of Flax"),
    "nnx_no_mask": Case(NNX, ("mask=mask", "mask=None"), r"blocks\.0\.attention"),
    "nnx_residual_after_norm": Case(
        NNX, (_ADDED, "x = self.norm1(x)\n        x = x + self.attention(x, mask=mask)"), r"blocks\.0"
    ),
    "nnx_scaled_embedding": Case(NNX, ("run(self.embed(ids)", "run(self.embed(ids) * WIDTH**0.5"), ""),
    "nnx_stopped_residual": Case(
        NNX, (_ADDED, _ADDED.replace("= x +", "= jax.lax.stop_gradient(x) +")), r"blocks\.1", "backward"
    ),
    "nnx_wrong_custom_vjp": Case(
        NNX, (*_custom_gradient(1.05), "self.norm2(x)", "passed(self.norm2(x))"), r"blocks\.1", "backward"
    ),
    "nnx_second_beta": Case(NNX, ("weight_decay=0.01", "b2=0.95, weight_decay=0.01"), "", "optimizer"),
    "nnx_clipped_by_value": Case(NNX, ("clip_by_global_norm(0.5)", "clip(0.5)"), "", "optimizer"),
    "nnx_against_linen_epsilon": Case(
        NNX, ("norm = nnx.LayerNorm(WIDTH, epsilon=1e-5", "norm = nnx.LayerNorm(WIDTH"), "norm", golden=LINEN
    ),
    "convnet_same_padding": Case(CONV, (", padding=1", ""), "Conv_2", reason="Flax's default"),
    "convnet_flattened_channels_last": Case(CONV, ("x.transpose(0, 3, 1, 2).reshape", "x.reshape"), ""),
    "convnet_default_momentum": Case(
        CONV, ("momentum=0.9, epsilon", "epsilon"), "BatchNorm_1", reason="Flax's default"
    ),
    "convnet_running_average": Case(CONV, ("train=True", "train=False"), "BatchNorm_0"),
    "convnet_statistics_dropped": Case(
        CONV, ("grads, statistics = ", "grads, _ = "), "BatchNorm_0|", "optimizer|forward"
    ),
    "convnet_average_pool": Case(CONV, ("nn.max_pool", "nn.avg_pool"), ""),
    "convnet_nesterov": Case(CONV, ("0.05, momentum=0.9", "0.05, momentum=0.9, nesterov=True"), "", "optimizer"),
    "convnet_no_decay": Case(CONV, ("optax.add_decayed_weights(5e-4), ", ""), "", "optimizer"),
    "plain_sigmoid": Case(PLAIN, ("jnp.tanh", "jax.nn.sigmoid"), ""),
    "plain_rate": Case(PLAIN, ("0.05", "0.06"), "", "optimizer"),
    "plain_against_plain_stopped": Case(
        PLAIN, ("hidden @", "jax.lax.stop_gradient(hidden) @"), "0", "backward", golden=PLAIN
    ),
}
CASES = HEALTHY | FAULTS
