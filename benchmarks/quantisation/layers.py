"""Quantised layers that belong to no library."""

import torch
from torch import nn

NF4 = torch.tensor(
    [-1, -0.696, -0.525, -0.395, -0.284, -0.185, -0.091, 0, 0.08, 0.161, 0.246, 0.338, 0.441, 0.563, 0.723, 1]
)


def matrix_of(layer):
    """With a row for each output. GPT-2's Conv1D keeps it the other way round."""
    weight = layer.weight.detach().float()
    return weight.T if type(layer).__name__ == "Conv1D" else weight.flatten(1)


def in_groups(matrix, group):
    """`group` is 0 for a whole row, and None for the whole matrix. A row that it does not divide is one group."""
    size = matrix.numel() if group is None else group if group and not matrix.shape[1] % group else matrix.shape[1]
    return matrix.reshape(-1, size)


def grid_of(groups, bits, is_symmetric, shrink=1.0):
    """The scale and the zero point of each group, for codes from 0 to 2**bits - 1."""
    if is_symmetric:
        scales = (shrink * groups.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)).clamp(min=1e-12)
        return scales, torch.full_like(scales, 2 ** (bits - 1))
    low, high = groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)
    scales = (shrink * (high - low) / (2**bits - 1)).clamp(min=1e-12)
    return scales, (-shrink * low / scales).round()


def encode(values, scales, zeros, bits):
    return ((values / scales).round() + zeros).clamp(0, 2**bits - 1)


def least_squares_grid(groups, bits, is_symmetric):
    """As an MSE observer chooses it: a narrower range has finer steps, and clips."""
    grids = [grid_of(groups, bits, is_symmetric, shrink) for shrink in (1.0, 0.9, 0.8, 0.7, 0.5, 0.3)]
    errors = [((encode(groups, *grid, bits) - grid[1]) * grid[0] - groups).square().sum(1) for grid in grids]
    best, rows = torch.stack(errors).argmin(0), torch.arange(len(groups))
    return tuple(torch.stack(part)[best, rows] for part in zip(*grids))


def compensated(matrix, inputs, scales, zeros, bits):
    """As GPTQ rounds: each column's error is handed on to the columns after it."""
    hessian = inputs.T @ inputs
    hessian += 0.05 * hessian.diag().mean() * torch.eye(len(hessian))
    factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(hessian)), upper=True)
    columns, codes = matrix.T.clone(), []
    for at, (scale, zero) in enumerate(zip(scales.T, zeros.T)):
        codes.append(encode(columns[at], scale, zero, bits))
        error = (columns[at] - (codes[-1] - zero) * scale) / factor[at, at]
        columns[at + 1 :].addr_(factor[at, at + 1 :], error, alpha=-1)
    return torch.stack(codes, dim=1)


class Packed(nn.Module):
    """A linear layer, convolution or embedding whose codes are bytes, with two in each if they have four bits.

    `activations` is None, "dynamic" for a scale for each token, or the ends of a static range.
    """

    def __init__(
        self,
        layer,
        bits=4,
        group=64,
        is_symmetric=True,
        by_column=False,
        rounding="nearest",
        activations=None,
        seen=None,
    ):
        super().__init__()
        matrix = matrix_of(layer).T if by_column else matrix_of(layer)
        groups = in_groups(matrix, group)
        scales, zeros = (least_squares_grid if rounding == "clipped" else grid_of)(groups, bits, is_symmetric)
        codes = encode(groups, scales, zeros, bits)
        if rounding == "table":
            scales, zeros = groups.abs().amax(1, keepdim=True).clamp(min=1e-12), torch.zeros_like(zeros)
            codes = torch.bucketize(groups / scales, (NF4[1:] + NF4[:-1]) / 2)
        elif rounding == "compensated":
            each = (part.expand_as(groups).reshape(matrix.shape) for part in (scales, zeros))
            codes = compensated(matrix, seen, *each, bits).reshape(groups.shape)
        self.bits, self._form, self._activations = bits, (matrix.shape, by_column, rounding == "table"), activations
        self._kernel = layer.weight.shape if isinstance(layer, nn.Conv2d) else None
        self._options = (layer.stride, layer.padding, layer.dilation, layer.groups) if self._kernel else ()
        self.bias = getattr(layer, "bias", None)
        self.register_buffer("scales", scales)
        self.register_buffer("zeros", zeros)
        self.register_buffer("packed", None)
        self.pack(codes)

    def pack(self, codes):
        flat = codes.to(torch.uint8).flatten()
        self.packed = flat[0::2] | flat[1::2] << 4 if self.bits <= 4 else flat

    def codes(self):
        codes = torch.stack([self.packed & 15, self.packed >> 4], -1) if self.bits <= 4 else self.packed
        return codes.reshape(len(self.scales), -1)

    def forward(self, x):
        shape, by_column, is_table = self._form
        levels = NF4[self.codes().long()] if is_table else self.codes().to(self.scales.dtype)
        weight = ((levels - self.zeros) * self.scales).reshape(shape)
        weight = weight.T if by_column else weight
        if not x.is_floating_point():
            return weight[x]
        if self._activations == "dynamic":
            step = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
            x = (x / step).round() * step
        elif self._activations:
            low, high = self._activations
            step = (high - low) / 255
            x = (x.clamp(low, high) / step).round() * step
        if self._kernel:
            return nn.functional.conv2d(x, weight.reshape(self._kernel).to(x.dtype), self.bias, *self._options)
        return nn.functional.linear(x, weight.to(x.dtype), self.bias)
