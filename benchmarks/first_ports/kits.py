"""The few things that PyTorch and MindSpore spell differently, so that each port is written once for both."""

from types import SimpleNamespace


def pytorch():
    import torch
    from torch import nn

    class Module(nn.Module):
        def forward(self, *args):
            return self.construct(*args)

    return SimpleNamespace(
        Module=Module,
        List=nn.ModuleList,
        Linear=nn.Linear,
        Embedding=nn.Embedding,
        LayerNorm=nn.LayerNorm,
        Patches=lambda channels, width, size: nn.Conv2d(channels, width, size, size),
        parameter=lambda values: nn.Parameter(torch.tensor(values)),
        tensor=torch.tensor,
        ops=torch,
        functional=nn.functional,
    )


def mindspore():
    import mindspore as ms
    from mindspore import nn, ops

    return SimpleNamespace(
        Module=nn.Cell,
        List=nn.CellList,
        Linear=lambda inputs, outputs, bias=True: nn.Dense(inputs, outputs, has_bias=bias),
        Embedding=nn.Embedding,
        LayerNorm=lambda width, eps: nn.LayerNorm((width,), epsilon=eps),
        Patches=lambda channels, width, size: nn.Conv2d(channels, width, size, size, pad_mode="valid", has_bias=True),
        parameter=lambda values: ms.Parameter(ms.Tensor(values)),
        tensor=ms.Tensor,
        ops=ops,
        functional=ops,
    )


KITS = {"pytorch": pytorch, "mindspore": mindspore}
