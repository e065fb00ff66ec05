"""Train the port from port.msgpack, as docs/how-to/port-to-flax.md saves it. Its optimizer has one mistake."""

from pathlib import Path

import jax
import numpy as np
import optax
import port
from flax import serialization
from flax.training.train_state import TrainState


@jax.jit
def train_step(state, ids, key):
    def loss_of(params):
        logits = state.apply_fn({"params": params}, ids, train=True, rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids % 5).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


params = serialization.msgpack_restore(Path("port.msgpack").read_bytes())["params"]
state = TrainState.create(apply_fn=port.Tagger(epsilon=1e-5).apply, params=params, tx=optax.adamw(1e-3))
for step, ids in enumerate(np.random.default_rng(0).integers(100, size=(2, 2, 16))):
    state, loss = train_step(state, ids, jax.random.key(step))
