"""How a call was written, from the caller's bytecode: a mode is told `add` for `a + b`, and all arguments by name."""

import dis
from bisect import bisect_right
from functools import lru_cache
from inspect import CO_VARARGS
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch.overrides import handle_torch_function

_OPERATOR_INSTRUCTIONS = ("BINARY_", "INPLACE_", "UNARY_", "COMPARE_OP", "CALL_INTRINSIC_1")
_CALL_INSTRUCTIONS = ("CALL", "PRECALL", "CALL_FUNCTION", "CALL_METHOD")
_KEYWORD_CALL_INSTRUCTIONS = ("CALL_FUNCTION_KW", "CALL_KW")
_CLIPPING_MODULES = ("clip_grad", "clip_grads")  # PyTorch's and Megatron's
_DISPATCH_CODE = handle_torch_function.__code__


class CallSite(NamedTuple):
    operator: bool = False
    operator_side: str = ""
    """`r` where the tensor is the right operand."""
    positional: int = 0
    keywords: tuple[str, ...] = ()
    clips_gradients: bool = False


def reflected(original: Any, tensor: Any, other: Any) -> Any:
    """Stands in for `__radd__` and `__rmul__`: only this frame tells `2 * x` from `x * 2`."""
    return original(tensor, other)


def dispatching_frame(frame: FrameType) -> FrameType | None:
    """The Python function of PyTorch that has handed its call to a mode; None if `frame` called a native one."""
    return frame.f_back if frame.f_code is _DISPATCH_CODE else None


def caller_of(function: FrameType) -> FrameType:
    """The frame that called a Python function, past the decorators that only pass `*args` on."""
    frame = function.f_back or function
    while frame.f_back is not None and frame.f_code.co_flags & CO_VARARGS and _is_library(frame):
        frame = frame.f_back
    return frame


def _is_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("torch.", "msprobe_", "typing_extensions", "warnings"))


def call_site(frame: FrameType) -> CallSite:
    """What `frame` is doing at this moment. An instruction that is not understood gives an empty site."""
    if frame.f_code is reflected.__code__:
        return CallSite(operator=True, operator_side="r")
    clips = str(frame.f_globals.get("__name__")).rpartition(".")[2] in _CLIPPING_MODULES
    instructions = _instructions(frame.f_code)
    at = bisect_right(instructions, frame.f_lasti, key=lambda instruction: instruction.offset) - 1
    now = instructions[at]
    if now.opname not in _CALL_INSTRUCTIONS + _KEYWORD_CALL_INSTRUCTIONS:
        return CallSite(operator=now.opname.startswith(_OPERATOR_INSTRUCTIONS), clips_gradients=clips)
    before = next(earlier for earlier in reversed(instructions[:at]) if earlier.opname != "PRECALL")
    has_keywords = before.opname == "KW_NAMES" or now.opname in _KEYWORD_CALL_INSTRUCTIONS
    keywords = frame.f_code.co_consts[before.arg or 0] if has_keywords else ()
    return CallSite(positional=(now.arg or 0) - len(keywords), keywords=keywords, clips_gradients=clips)


@lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]
