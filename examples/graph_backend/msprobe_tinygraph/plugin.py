from msprobe_core.hookspecs import Backend, hookimpl
from msprobe_core.ops.traits import Trait
from msprobe_core.registry import ApiRegistry


def runner(model):
    if type(model).__module__ != "tinygraph":
        return None
    from msprobe_tinygraph.runner import GraphRunner

    return GraphRunner(model)


def watch(steps):
    from msprobe_tinygraph.runner import watch

    return watch(steps)


@hookimpl
def msprobe_hook_managers():
    return [Backend(framework="tinygraph", package="tinygraph", runner=runner, watch=watch)]


@hookimpl
def msprobe_api_registries():
    return [ApiRegistry(("tinygraph",), traits={"project": Trait.PRODUCTS})]
