"""The classifier in linen, with the channels last. As in Flax's MNIST example, the update is a function of its own."""

import jax
import optax
from flax import linen as nn
from flax.training.train_state import TrainState

from benchmarks.flax_ports.programs.data import CLASSES, IMAGES, LABELS


def call(model, images):
    return model(images.transpose(0, 2, 3, 1))


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        x = nn.relu(nn.BatchNorm(not train, momentum=0.9)(nn.Conv(8, (3, 3), use_bias=False)(x)))
        x = nn.relu(x + nn.BatchNorm(not train, momentum=0.9, epsilon=1e-5)(nn.Conv(8, (3, 3), use_bias=False)(x)))
        x = nn.max_pool(nn.Conv(6, (3, 3), strides=2, padding=1)(x), (2, 2), (2, 2))
        return nn.Dense(CLASSES)(x.transpose(0, 3, 1, 2).reshape(len(x), -1))


def build(weights=None):
    model = Classifier()
    return model.bind(weights or jax.jit(model.init)(jax.random.key(0), IMAGES[0].transpose(0, 2, 3, 1)))


def weights_of(model):
    return model.variables


@jax.jit
def gradients(state, statistics, images, labels):
    def loss_of(params):
        logits, changed = state.apply_fn({"params": params, "batch_stats": statistics}, images, mutable="batch_stats")
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, CLASSES)).mean(), changed["batch_stats"]

    return jax.grad(loss_of, has_aux=True)(state.params)


@jax.jit
def update(state, grads):
    return state.apply_gradients(grads=grads)


def train(model):
    model, variables = model.unbind()
    tx = optax.chain(optax.add_decayed_weights(5e-4), optax.sgd(0.05, momentum=0.9))
    state, statistics = (
        TrainState.create(apply_fn=model.apply, params=variables["params"], tx=tx),
        variables["batch_stats"],
    )
    for images, labels in zip(IMAGES[:2], LABELS):
        grads, statistics = gradients(state, statistics, images.transpose(0, 2, 3, 1), labels)
        state = update(state, grads)
    return state.params, statistics
