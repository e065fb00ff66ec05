"""What kind of work each op does. An op without traits gets the general rules."""

from enum import Flag, auto
from functools import lru_cache

from msprobe_core.ops.names import normal_name


class Trait(Flag):
    NONE = 0
    REARRANGING = auto()  # moves values and computes none, so two implementations may differ in it
    CAST = auto()  # only converts a tensor or moves it to a device
    EXACT = auto()  # involves no rounding
    ARITHMETIC = auto()  # rounds once or twice for each element
    SELECTING = auto()  # each element of its result is one of its inputs' or a constant, at most scaled
    COMMUTATIVE = auto()
    ADDITIVE = auto()
    REDUCING = auto()
    PRODUCTS = auto()  # sums products of two operands: a matrix product or a convolution
    MATRIX_PRODUCT = auto()  # is held to the `ulp` standard, and may run in TF32
    SINGLE_SUM = auto()  # each element is one sum, which a correct kernel accumulates in float32 or better
    NORMALISING = auto()
    CENTRING = auto()  # subtracts the mean of its input, which cancels where that is large
    EXPONENTIAL = auto()  # an absolute error in its input becomes a relative one in its output
    DISTANCES = auto()  # subtracts two tensors that training has made alike
    ATTENTION = auto()
    PERIODIC = auto()
    LOGARITHM = auto()  # a relative error in its input becomes an absolute one in its output
    CONVOLUTION = auto()
    RECURRENT = auto()
    ACTIVATION = auto()  # a fixed function of each element, which no other one can stand for
    TWO_FORMULAS = auto()  # has two definitions, which differ by little more than libraries' approximations do
    APPROXIMATED = auto()  # each library approximates it in its own way
    CHOOSING = auto()  # may choose either index between equal values
    STEPPED = auto()  # its result jumps where an input crosses a point
    NONSMOOTH = auto()  # it has a non-differentiable point, where its gradient jumps
    RANDOM = auto()  # depends on the random state
    SAMPLING = auto()  # its results are independent random draws
    OVERWRITING = auto()  # in place, keeps nothing of its first argument
    UNINITIALISED = auto()  # returns memory that holds no values yet
    ALLOCATING = auto()  # only takes memory, which may keep or be given values

    # Flag makes each result anew, which is slow for what the diagnosis does with every call.
    __and__, __or__ = lru_cache(4096)(Flag.__and__), lru_cache(4096)(Flag.__or__)
    __bool__, __contains__ = lru_cache(4096)(Flag.__bool__), lru_cache(4096)(Flag.__contains__)
    __hash__ = object.__hash__


# Each row gives its traits to all of its ops, which are spelt as `normal_name` spells them.
_TABLE = (
    (
        Trait.REARRANGING,
        "reshape transpose expand squeeze unsqueeze contiguous clone to getitem split unbind cat stack narrow select"
        " repeat tile detach identity",
    ),
    (
        Trait.CAST,
        "to type typeas astype cast float double half bfloat16 long int short char byte bool cfloat cdouble cpu cuda"
        " npu",
    ),
    (
        Trait.EXACT,
        "abs absolute argmin bitwiseand broadcastto ceil equal fill flatten floor gather greater greaterequal histc"
        " isfinite isnan less lessequal logicaland logicalnot logicalor maskedfill maxpool3d maximum minimum neg"
        " nonzero notequal onehot pad relu reshape round select sign sort tile topk transpose tril triu typeas",
    ),
    (Trait.ARITHMETIC, "add sub rsub mul div divide leakyrelu prelu reciprocal rsqrt square"),
    (
        Trait.SELECTING,
        "mul div neg where maskedfill pad roll flip gather indexselect embedding repeatinterleave dropout",
    ),
    (Trait.COMMUTATIVE, "add mul maximum minimum and or eq ne logicaland logicalor"),
    (Trait.ADDITIVE, "add sub rsub biasadd lerp addcmul addcdiv allreduce diff"),
    (Trait.REDUCING, "sum mean nansum nanmean cumsum avgpool1d avgpool2d adaptiveavgpool1d adaptiveavgpool2d"),
    (Trait.PRODUCTS, "linear matmul addmm baddbmm einsum dot mv conv1d conv2d conv3d convtranspose2d"),
    (Trait.MATRIX_PRODUCT, "bilinear chainmatmul"),
    (Trait.MATRIX_PRODUCT | Trait.SINGLE_SUM, "matmul mm bmm mv addmm addbmm baddbmm linear hspmm smm sspaddmm"),
    (Trait.SINGLE_SUM, "conv1d conv2d conv3d convtranspose1d convtranspose2d convtranspose3d"),
    (Trait.SINGLE_SUM, "addmv dot sum mean npulinear dense batchmatmul reducesum reducemean"),
    (Trait.NORMALISING, "layernorm groupnorm batchnorm instancenorm rmsnorm"),
    (Trait.CENTRING, "layernorm groupnorm batchnorm instancenorm std var stdmean varmean"),
    (Trait.EXPONENTIAL | Trait.APPROXIMATED, "softmax logsoftmax exp sigmoid logsumexp tanh"),
    (Trait.EXPONENTIAL | Trait.APPROXIMATED, "crossentropy binarycrossentropywithlogits"),
    (Trait.DISTANCES, "mseloss l1loss smoothl1loss huberloss dist cdist"),
    (Trait.ATTENTION | Trait.APPROXIMATED, "scaleddotproductattention npufusionattention flashattentionscore"),
    (Trait.LOGARITHM, "log log2 log10"),
    (Trait.CONVOLUTION, "conv1d conv2d conv3d convtranspose1d convtranspose2d convtranspose3d convolution"),
    (Trait.RECURRENT, "rnn rnntanh rnnrelu lstm gru"),
    (Trait.ACTIVATION, "relu relu6 leakyrelu gelu silu mish elu selu celu tanh sigmoid erf softplus hardswish"),
    (Trait.ACTIVATION, "hardsigmoid softsign"),
    (Trait.TWO_FORMULAS, "gelu"),
    (Trait.PERIODIC, "sin cos polar"),
    (Trait.APPROXIMATED, "gelu silu erf mish softplus elu sin cos log log1p pow rsqrt"),
    (Trait.CHOOSING | Trait.NONSMOOTH, "argmax argmin argsort topk sort max min median kthvalue mode multinomial"),
    (Trait.STEPPED, "round floor ceil trunc sign floordiv floordivide remainder mod fmod"),
    (
        Trait.NONSMOOTH,
        "relu relu6 leakyrelu prelu hardtanh hardswish abs clamp clip clampmin clampmax threshold l1loss",
    ),
    (Trait.NONSMOOTH, "maximum minimum amax amin where maxpool1d maxpool2d maxpool3d adaptivemaxpool2d"),
    (Trait.RANDOM, "dropout dropout1d dropout2d dropout3d"),
    (Trait.RANDOM | Trait.SAMPLING, "rand randn randint randperm randlike randnlike randintlike random uniform normal"),
    (Trait.RANDOM | Trait.SAMPLING, "bernoulli multinomial exponential cauchy lognormal geometric poisson"),
    (Trait.OVERWRITING, "copy fill zero uniform normal"),
    (Trait.UNINITIALISED | Trait.ALLOCATING, "empty emptylike emptystrided emptypermuted emptywithformat"),
    (Trait.UNINITIALISED | Trait.ALLOCATING, "newempty newemptystrided"),
    (Trait.ALLOCATING, "new resize resizeas"),
)


@lru_cache(maxsize=4096)
def traits_of(op: str) -> Trait:
    """`op` may be in any spelling. A framework's aliases, such as `dense`, are for the caller to resolve."""
    name, found = normal_name(op), Trait.NONE
    for traits, names in _TABLE:
        if name in names.split():
            found |= traits
    return found
