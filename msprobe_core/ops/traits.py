"""Families of ops that behave alike under rounding, by canonical name. An op in none of them gets the general rules."""


def _family(names: str) -> frozenset[str]:
    return frozenset(names.split())


REARRANGING = _family(
    "reshape transpose expand squeeze unsqueeze contiguous clone to getitem split unbind cat stack narrow select"
    " repeat tile detach identity"
)
"""They move values and compute none, so two spellings of one computation differ in them freely."""
COMMUTATIVE = _family("add mul maximum minimum and or eq ne logicaland logicalor")
ADDITIVE = _family("add sub rsub biasadd lerp addcmul addcdiv allreduce")
REDUCING = _family("sum mean nansum nanmean cumsum avgpool1d avgpool2d adaptiveavgpool1d adaptiveavgpool2d")
PRODUCTS = _family("linear matmul addmm baddbmm einsum dot mv conv1d conv2d conv3d convtranspose2d")
NORMALISING = _family("layernorm groupnorm batchnorm instancenorm")
EXPONENTIAL = _family("softmax logsoftmax exp sigmoid logsumexp crossentropy binarycrossentropywithlogits tanh")
"""An absolute error in their input becomes a relative one in their output."""
DISTANCES = _family("mseloss l1loss smoothl1loss huberloss dist cdist")
"""They subtract two tensors that training has made alike."""
ATTENTION = _family("scaleddotproductattention npufusionattention flashattentionscore")
PERIODIC = _family("sin cos polar")
APPROXIMATED = EXPONENTIAL | ATTENTION | _family("gelu silu erf mish softplus elu sin cos log log1p pow rsqrt")
"""Libraries approximate them, each in its own way."""
CHOOSING = _family("argmax argmin argsort topk sort max min median kthvalue mode multinomial")
"""Between equal values they may choose either index."""
STEPPED = _family("round floor ceil trunc sign floordiv floordivide remainder mod fmod")
KINKED = CHOOSING | _family(
    "relu relu6 leakyrelu prelu hardtanh hardswish abs clamp clip clampmin clampmax maximum minimum amax amin where"
    " maxpool1d maxpool2d maxpool3d adaptivemaxpool2d l1loss threshold"
)
"""Their gradient jumps where an input crosses a point."""
RANDOM = _family(
    "dropout dropout1d dropout2d dropout3d rand randn randint randperm randlike randnlike bernoulli normal uniform"
    " multinomial"
)
OVERWRITING = _family("copy fill zero uniform normal")
"""In place, they keep nothing of their first argument."""
UNINITIALISED = _family("empty emptylike emptystrided emptywithformat newempty newemptystrided")
