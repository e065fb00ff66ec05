"""The two layers in JAX alone, with the update written by hand."""

import jax
import jax.numpy as jnp

from benchmarks.flax_ports.programs import torch_perceptron
from benchmarks.flax_ports.programs.data import IMAGES, LABELS


def build(weights=None):
    layers = torch_perceptron.build()[::2]
    return [{"w": fc.weight.detach().numpy().T.copy(), "b": fc.bias.detach().numpy()} for fc in layers]


def loss_of(params, x, labels):
    hidden = jnp.tanh(x @ params[0]["w"] + params[0]["b"])
    logits = hidden @ params[1]["w"] + params[1]["b"]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()


@jax.jit
def step(params, x, labels):
    loss, grads = jax.value_and_grad(loss_of)(params, x, labels)
    return jax.tree.map(lambda weight, grad: weight - 0.05 * grad, params, grads), loss


def train(params):
    for images, labels in zip(IMAGES[:2].reshape(2, 4, -1), LABELS):
        params, loss = step(params, images, labels)
    return params, loss
