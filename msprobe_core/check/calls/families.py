"""What kind of work an op does, told from its name in any framework."""

import re

_OPERATOR = re.compile(r"[ri](add|sub|mul|div|truediv|floordiv|mod|pow|matmul|and|or|xor|[lr]shift)")


def plain_name(op: str) -> str:
    """One name for an op's variants: `add_`, `__radd__`, `_foreach_add_` and the primitive `Add` all give `add`."""
    name = op.rpartition(".")[2].lower().removeprefix("_foreach_").strip("_")
    if op.startswith("__") and (match := _OPERATOR.fullmatch(name)):
        name = match[1]
    return "div" if name == "truediv" else name


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


class Family:
    """Sets of plain names."""

    CASTS = _names(
        """to type type_as astype cast float double half bfloat16 long int short char byte bool cfloat cdouble cpu cuda
        npu"""
    )
    PRODUCTS = _names("matmul mm bmm mv addmm addbmm baddbmm linear bilinear chain_matmul hspmm smm sspaddmm")
    SUMS = (PRODUCTS - {"bilinear", "chain_matmul"}) | _names(
        """addmv dot sum mean conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d npu_linear dense
        batchmatmul reducesum reducemean"""
    )
    """Each element is one sum, which a correct kernel accumulates in float32 or better and rounds at the end."""
    EXACT = _names(
        """abs absolute argmin bitwise_and broadcast_to ceil equal fill flatten floor gather greater greater_equal histc
        isfinite isnan less less_equal logical_and logical_not logical_or masked_fill max_pool3d maximum minimum neg
        nonzero not_equal one_hot pad relu reshape round select sign sort tile topk transpose tril triu type_as"""
    )
    """They involve no rounding."""
    ARITHMETIC = _names("add sub rsub mul div divide leaky_relu prelu reciprocal rsqrt square")
    SAMPLERS = _names(
        """rand randn randint randperm rand_like randn_like randint_like uniform normal bernoulli multinomial random
        exponential cauchy log_normal geometric poisson"""
    )
    """Their results are independent random draws."""


def is_uninitialised(op: str) -> bool:
    return bool(re.fullmatch(r"(new_)?empty(_like|_strided|_permuted)?|new|resize(_as)?", plain_name(op)))


def is_collective(prefix: str) -> bool:
    return "distributed" in prefix.lower() or "c10d" in prefix


def is_gradient(op: str) -> bool:
    return op.endswith(("_backward", "_grad"))
