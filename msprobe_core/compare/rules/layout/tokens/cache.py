"""`cache`: the values depart only in tokens that depend on earlier calls, through the cache of keys and values."""

from msprobe_core.compare.rules.layout.blamed import Blamed, LayoutReason


def cache(blamed: Blamed) -> LayoutReason | None:
    cached = blamed.arrangement.follows_cache
    if not blamed.departs_only_at(cached) or not blamed.spares(~cached):
        return None
    message = (
        "the first call of each sequence is right, and tokens that read the cache differ: look at the slots that it"
        " writes and reads"
    )
    if blamed.arrangement.position_taker is None:
        message += ", and at the positions"
    return LayoutReason("cache", message)
