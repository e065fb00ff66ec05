from msprobe_core.numerics.summary import Summary

DTYPES: tuple[str, ...]
VECTORS: str

def summarise(
    result: type[Summary],
    address: int,
    kind: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    width: int,
    part: int,
) -> Summary | None: ...
def gather(address: int, kind: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> bytes: ...
