"""The entry point. `msprobe compare` loads it too, so it does not import tinynet."""

from msprobe_core.hookspecs import Backend, hookimpl


def create():
    from msprobe_tinynet.hooks import TinyHooks

    return TinyHooks()


@hookimpl
def msprobe_hook_managers():
    return [Backend(framework="tinynet", package="tinynet", create=create)]


@hookimpl
def msprobe_comparators():
    from msprobe_tinynet.comparators import SameChoice

    return [SameChoice()]
