"""The entry point. It imports neither onnx nor ONNX Runtime until it is given one of their models."""

import os
import sys
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import Any

from msprobe_core.errors import MsprobeError
from msprobe_core.hookspecs import Backend, hookimpl
from msprobe_core.registry import ApiRegistry
from msprobe_onnx.vocabulary import FRAMEWORK, REGISTRY

_MODEL_CLASSES = {"onnxruntime": "InferenceSession", "onnx": "ModelProto", "torch.onnx": "ONNXProgram"}


def runner(model: Any) -> Any:
    is_file = isinstance(model, str | os.PathLike) and str(model).lower().endswith(".onnx")
    classes = tuple(getattr(sys.modules.get(package), name, ()) for package, name in _MODEL_CLASSES.items())
    if not is_file and not isinstance(model, classes):
        return None
    if find_spec("onnxruntime") is None:
        raise MsprobeError("ONNX Runtime is not installed. Install onnxruntime, or its build for your device.")
    from msprobe_onnx.runner import SessionRunner

    return SessionRunner(model)


def watch(steps: Any) -> AbstractContextManager[None]:
    from msprobe_onnx.watching import watching

    return watching(steps)


@hookimpl
def msprobe_hook_managers() -> list[Backend]:
    return [Backend(framework=FRAMEWORK, package="onnxruntime", runner=runner, watch=watch)]


@hookimpl
def msprobe_api_registries() -> list[ApiRegistry]:
    return [REGISTRY]
