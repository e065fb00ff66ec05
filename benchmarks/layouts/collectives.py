"""Communication with gradients, as hand-written tensor parallelism has it."""

import torch
import torch.distributed as dist


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(context, x, forward, backward):
        context.backward = backward
        return forward(x)

    @staticmethod
    def backward(context, gradient):
        return context.backward(gradient), None, None


exchange = _Exchange.apply
"""Apply one function to a tensor, and another to its gradient."""


class Group:
    def __init__(self, group):
        self.group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)

    def keep(self, x):
        return x.clone()

    def add(self, x, op=dist.ReduceOp.SUM):
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, op, self.group)
        return total

    def mine(self, x, axis=1):
        return x.chunk(self.size, axis)[self.rank].contiguous()

    def join(self, x, axis=1, order=1):
        parts = [torch.empty_like(x, memory_format=torch.contiguous_format) for _ in range(self.size)]
        dist.all_gather(parts, x.contiguous(), self.group)
        return torch.cat(parts[::order], axis)

    def add_mine(self, x):
        return self.mine(self.add(x))
