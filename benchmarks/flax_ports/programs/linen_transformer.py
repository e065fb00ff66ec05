"""The transformer in linen, with its attention written out."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax.training.train_state import TrainState

from benchmarks.flax_ports.programs.data import HEADS, LAYERS, LENGTH, TOKENS, VOCABULARY, WIDTH

Dense, Embed, LayerNorm = nn.Dense, nn.Embed, partial(nn.LayerNorm, epsilon=1e-5)


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x):
        q, k, v = (Dense(WIDTH, name=name)(x).reshape(*x.shape[:2], HEADS, -1) for name in ("query", "key", "value"))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
        scores = jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -1e9)
        y = jnp.einsum("bhqk,bkhd->bqhd", nn.softmax(scores, axis=-1), v)
        return Dense(WIDTH, name="out")(y.reshape(x.shape))


class Block(nn.Module):
    train: bool

    @nn.compact
    def __call__(self, x, _=None):
        x = x + Attention(name="attention")(LayerNorm(name="norm1")(x))
        hidden = nn.gelu(Dense(3 * WIDTH, name="up")(LayerNorm(name="norm2")(x)), approximate=False)
        return x + nn.Dropout(0.1, deterministic=not self.train)(Dense(WIDTH, name="down")(hidden)), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, ids, train=True):
        embed = Embed(VOCABULARY, WIDTH, name="embed")
        x = embed(ids) + Embed(LENGTH, WIDTH, name="positions")(jnp.arange(ids.shape[1]))
        for layer in range(LAYERS):
            x, _ = Block(train, name=f"blocks_{layer}")(x)
        return embed.attend(LayerNorm(name="norm")(x))


def build(weights=None):
    model = Transformer()
    return model.bind(weights or jax.jit(model.init)(jax.random.key(0), TOKENS[0, :, :-1]))


def weights_of(model):
    return model.variables


@partial(jax.jit, donate_argnums=0)
def train_step(state, tokens, key):
    def loss_of(params):
        logits = state.apply_fn(
            {"params": params}, tokens[:, :-1], rngs={"dropout": jax.random.fold_in(key, state.step)}
        )
        loss = optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), tokens[:, 1:]).mean()
        return loss, (logits.argmax(-1) == tokens[:, 1:]).mean()

    (loss, accuracy), grads = jax.value_and_grad(loss_of, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads), {"loss": loss, "accuracy": accuracy}


@jax.jit
def eval_step(state, tokens):
    return state.apply_fn({"params": state.params}, tokens[:, :-1], train=False).argmax(-1)


def train(model):
    model, variables = model.unbind()
    jax.jit(model.init)(jax.random.key(0), TOKENS[0, :, :-1])
    params = jax.tree.map(jnp.array, variables["params"])
    rate = optax.linear_schedule(1e-5, 3e-3, 299)
    decays = jax.tree.map_with_path(lambda path, _: path[-1].key in ("kernel", "embedding"), params)
    tx = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(rate, weight_decay=0.01, mask=decays))
    state, results = TrainState.create(apply_fn=model.apply, params=params, tx=tx), []
    for tokens in TOKENS[:2]:
        state, metrics = train_step(state, tokens, jax.random.key(1))
        results += [metrics, eval_step(state, TOKENS[2])]
    return results, state.params
