from msprobe_core.numerics.masks import Masked
from msprobe_core.numerics.summary import Summary

DTYPES: tuple[str, ...]
VECTORS: str

def summarise(
    summary: type[Summary],
    masked: type[Masked],
    kind: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    whole: bool,
    width: int,
    address: int,
    /,
) -> Summary | None: ...
