"""`npu_fusion_attention` and its gradient, by the definition and the schema of torch_npu."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor

from msprobe_core.check.calls.cases import Unjudgeable
from msprobe_core.check.reference.operators import PartlyDefined
from msprobe_torch.check.pullback import pull_back

_UNLIMITED = 2**31 - 1
_REPEATS = 8  # the kernel writes each row's maximum and sum this many times


@dataclass
class _Options:
    """The arguments after `input_layout`, in their order."""

    pse: Tensor | None = None
    padding_mask: Tensor | None = None
    atten_mask: Tensor | None = None
    scale: float = 1.0
    keep_prob: float = 1.0
    pre_tockens: int = _UNLIMITED
    next_tockens: int = _UNLIMITED
    inner_precise: int = 0
    prefix: Any = None
    actual_seq_qlen: Any = None
    actual_seq_kvlen: Any = None
    sparse_mode: int = 0
    gen_mask_parallel: bool = True
    sync: bool = False
    softmax_layout: str = ""
    sink: Tensor | None = None
    dropout_mask: Tensor | None = None
    seed: int = 0
    offset: int = 0

    def hidden(self, rows: int, columns: int, batches: range, device: Any) -> Tensor | None:
        """True where a query does not see a key."""
        mode, mask = self.sparse_mode, self.atten_mask
        mode = 0 if mask is None else mode  # without a mask, the kernel ignores `sparse_mode`
        if mode in (7, 8) or self.sink is not None:
            raise Unjudgeable("its reference lacks sparse modes 7 and 8, and `sink`")
        if mode in (0, 1, 5):
            return None if mask is None else mask[..., :rows, :columns].bool()
        # The mask of the other modes is a fixed, compressed triangle that stands for a rule.
        keys = torch.arange(columns, device=device)
        ahead = keys - torch.arange(rows, device=device)[:, None] - (0 if mode == 2 else columns - rows)
        if mode == 4:
            return (ahead > self.next_tockens) | (-ahead > self.pre_tockens)
        if mode == 6:
            prefixes = torch.tensor([self.prefix[batch] for batch in batches]).to(device)
            return (ahead > 0) & (keys >= prefixes[:, None, None, None])
        return ahead > 0

    def bias(self, rows: int, columns: int) -> Tensor | None:
        pse = self.pse
        if pse is not None and (pse.dim() != 4 or pse.shape[2] not in (1, rows) or pse.shape[3] != columns):
            raise Unjudgeable("its reference lacks a compressed `pse`")
        return pse


Kernel = Callable[[Tensor, Tensor, Tensor, Any, Any, float], tuple[Tensor, ...]]
"""Takes BNSD query, key and value, the bias, the mask and the scale. Gives the output and any softmax statistics."""


def _defined(query: Tensor, key: Tensor, value: Tensor, bias: Any, hidden: Any, scale: float) -> tuple[Tensor, ...]:
    scores = query @ key.mT
    scores = (scores if bias is None else scores + bias) * scale
    if hidden is None:
        blind = torch.zeros(1, dtype=torch.bool)
    else:
        blind = hidden.all(-1, keepdim=True)  # a query that sees nothing gives zeros
        scores = scores.masked_fill(hidden & ~blind, -torch.inf)
    output = scores.softmax(-1).masked_fill(blind, 0) @ value
    if blind.any():
        return (output,)
    peak = scores.detach().amax(-1, keepdim=True)
    return output, peak, (scores.detach() - peak).exp().sum(-1, keepdim=True)


def _pytorchs(query: Tensor, key: Tensor, value: Tensor, bias: Any, hidden: Any, scale: float) -> tuple[Tensor, ...]:
    mask = None if hidden is None else ~hidden
    if bias is not None:
        mask = bias * scale if hidden is None else torch.where(hidden, -torch.inf, bias * scale)
    return (torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale),)


def _attend(
    kernel: Kernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    *rest: Any,
    **named: Any,
) -> tuple[Tensor, ...]:
    options, layout = _Options(*rest, **named), input_layout.upper()

    def attend(batches: range, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (k, v))
        rows, columns = q.shape[2], k.shape[2]
        return kernel(
            q, k, v, options.bias(rows, columns), options.hidden(rows, columns, batches, q.device), options.scale
        )

    if layout == "TND":
        pieces = [
            attend(
                range(at, at + 1), *(part.transpose(0, 1)[None] for part in (query[queries], key[keys], value[keys]))
            )
            for at, (queries, keys) in enumerate(zip(_spans(options.actual_seq_qlen), _spans(options.actual_seq_kvlen)))
            if queries.stop > queries.start
        ]
        output, *statistics = zip(*pieces)
        # Unless asked otherwise, the kernel stores each sequence's statistics head by head, under the shape [T, N, 8].
        turn = options.softmax_layout == "TND"
        joined = [
            torch.cat([(piece[0].transpose(0, 1) if turn else piece).flatten() for piece in part])
            for part in statistics
        ]
        shaped = [part.view(-1, head_num, 1).expand(-1, -1, _REPEATS) for part in joined]
        results = torch.cat([piece[0].transpose(0, 1) for piece in output]), *shaped
        return tuple(torch.nn.functional.pad(part, (0, 0, 0, 0, 0, len(query) - len(part))) for part in results)
    if layout not in ("BSH", "SBH", "BSND", "BNSD"):
        raise Unjudgeable(f"its reference lacks the layout {layout}")
    if layout.endswith("H"):
        key_heads = key.shape[-1] // (query.shape[-1] // head_num)
        query, key, value = (
            query.unflatten(-1, (head_num, -1)),
            *(part.unflatten(-1, (key_heads, -1)) for part in (key, value)),
        )
    axes = layout.replace("H", "ND")
    query, key, value = (torch.einsum(f"{axes}->BNSD", part) for part in (query, key, value))
    result, *rows = attend(range(len(query)), query, key, value)
    result = torch.einsum(f"BNSD->{axes}", result)
    return result.flatten(2) if layout.endswith("H") else result, *(part.expand(-1, -1, -1, _REPEATS) for part in rows)


def _spans(ends: Any) -> Iterator[slice]:
    return map(slice, (0, *ends), ends)


def _computed_rows(names: tuple[str, ...], *args: Any, **named: Any) -> dict[int, int]:
    """Trailing zeros among the ends of packed sequences leave the last rows out."""
    given = {**dict(zip(names, args)), **named}
    if given["input_layout"].upper() != "TND":
        return {}
    ends = (len(given["query"]), max(given["actual_seq_qlen"])), (len(given["key"]), max(given["actual_seq_kvlen"]))
    return dict(sorted(ends, reverse=True))


def _gradients(
    kernel: Kernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    **named: Any,
) -> tuple[Tensor, ...]:
    """The softmax is computed again, so the saved results of the forward call are not needed."""
    for saved in ("softmax_max", "softmax_sum", "softmax_in", "attention_in", "numels"):
        named.pop(saved, None)
    named["scale"] = named.pop("scale_value", 1.0)
    return pull_back(
        lambda q, k, v: _attend(kernel, q, k, v, head_num, input_layout, **named)[0], dy, query, key, value
    )


_ARGUMENTS = ("query", "key", "value", "head_num", "input_layout", *(option.name for option in fields(_Options)))
_GRAD_ARGUMENTS = ("query", "key", "value", "dy", "head_num", "input_layout")
fusion_attention = PartlyDefined(partial(_attend, _defined), partial(_computed_rows, _ARGUMENTS))
fusion_attention_grad = PartlyDefined(partial(_gradients, _defined), partial(_computed_rows, _GRAD_ARGUMENTS))
# What stands in for the fused op in a replay on CUDA or the CPU.
attention_elsewhere = partial(_attend, _pytorchs)
attention_gradients_elsewhere = partial(_gradients, _pytorchs)
