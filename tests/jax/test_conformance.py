import jax.numpy as jnp
from flax import linen, nnx

from msprobe_core.testing import RunnerConformance


class LinenTanh(linen.Module):
    def __call__(self, x):
        return jnp.tanh(x)


class LinenNet(linen.Module):
    widths: tuple[int, int]

    @linen.compact
    def __call__(self, x):
        hidden = LinenTanh(name="act")(linen.Dense(self.widths[0], use_bias=False, name="first")(x))
        return linen.Dense(self.widths[1], use_bias=False, name="second")(hidden)


class TestLinen(RunnerConformance):
    framework = "jax"

    def model(self, first, second):
        params = {"first": {"kernel": jnp.asarray(first.T)}, "second": {"kernel": jnp.asarray(second.T)}}
        return LinenNet((len(first), len(second))).bind({"params": params})

    def call(self, model, x):
        module, variables = model.unbind()
        return module.apply(variables, x)


class NnxTanh(nnx.Module):
    def __call__(self, x):
        return jnp.tanh(x)


class NnxNet(nnx.Module):
    def __init__(self, first, second):
        self.first, self.act, self.second = self.linear(first), NnxTanh(), self.linear(second)

    @staticmethod
    def linear(weight):
        return nnx.Linear(
            *weight.T.shape, use_bias=False, kernel_init=lambda *_: jnp.asarray(weight.T), rngs=nnx.Rngs(0)
        )

    def __call__(self, x):
        return self.second(self.act(self.first(x)))


class TestNnx(RunnerConformance):
    framework = "jax"

    def model(self, first, second):
        return NnxNet(first, second)
