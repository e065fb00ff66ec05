"""Run a `torch.export` program as the tree of modules that it was made from."""

import warnings
from typing import Any

import torch


def as_modules(program: Any) -> Any:
    """Each module gets the name of the class that it was traced from, by which the diagnosis knows its kind."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # of PyTorch's own code
        root = torch.export.unflatten(program)
    stacks = (node.meta.get("nn_module_stack") or {} for node in program.graph.nodes)
    classes = {path: name for stack in stacks for path, name in stack.values()}
    for path, module in root.named_modules():
        module.training = False  # the modes were fixed at the export
        if path and path in classes:
            module.__class__ = type(classes[path].rpartition(".")[2], (type(module),), {})
    return root
