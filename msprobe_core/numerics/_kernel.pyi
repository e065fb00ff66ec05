from msprobe_core.numerics.summary import Summary

DTYPES: tuple[str, ...]

def summarise(
    result: type[Summary], address: int, kind: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Summary | None: ...
