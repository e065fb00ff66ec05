"""The transformer in nnx, with Flax's attention, and its blocks under `scan` and `remat`."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from benchmarks.flax_ports.programs.data import HEADS, LAYERS, LENGTH, TOKENS, VOCABULARY, WIDTH


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm1 = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.norm2 = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.up, self.down = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs), nnx.Linear(3 * WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x, mask):
        x = x + self.attention(self.norm1(x), mask=mask)
        return x + self.dropout(self.down(nnx.gelu(self.up(self.norm2(x)), approximate=False)))


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.positions = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs), nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.blocks = nnx.vmap(Block)(rngs.split(LAYERS))
        self.norm = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)

    def __call__(self, ids):
        mask = nnx.make_causal_mask(ids)

        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        @nnx.remat
        def run(x, block):
            return block(x, mask)

        x = run(self.embed(ids) + self.positions(jnp.arange(ids.shape[1])), self.blocks)
        return self.embed.attend(self.norm(x))


def build(weights=None):
    model = nnx.jit(lambda: Transformer(nnx.Rngs(0)))()
    if weights is not None:
        nnx.update(model, jax.tree.map(jnp.array, weights))
    return model


def weights_of(model):
    return nnx.to_pure_dict(nnx.state(model, nnx.Param))


@nnx.jit
def train_step(model, optimizer, tokens):
    def loss_of(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens[:, :-1]), tokens[:, 1:]).mean()

    loss, grads = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    return loss


@nnx.jit
def eval_step(model, tokens):
    return model(tokens[:, :-1]).argmax(-1)


def decays(params):
    return jax.tree.map_with_path(
        lambda path, _: any(f"'{name}'" in str(path) for name in ("kernel", "embedding")), params
    )


def train(model):
    rate = optax.linear_schedule(1e-5, 3e-3, 299)
    tx = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(rate, weight_decay=0.01, mask=decays))
    optimizer, results = nnx.Optimizer(model, tx, wrt=nnx.Param), []
    for tokens in TOKENS[:2]:
        model.train()
        results.append(train_step(model, optimizer, tokens))
        model.eval()
        results.append(eval_step(model, TOKENS[2]))
    return results, weights_of(model)
