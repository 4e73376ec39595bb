"""A convolution whose windows tile the image is a matmul. cuDNN pads its few channels, and is slower."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn import functional

from kernwright.integrations.backend.calls import calls_of, example, replace, sizes_of

_PARAMETERS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


def multiply_patches(module: GraphModule) -> None:
    """Only halves: floats have a TF32 setting of their own for convolutions."""
    for node, given in calls_of(module, torch.conv2d, *_PARAMETERS):
        result, window = example(node), tuple(sizes_of(given["weight"])[2:])
        if result.dim() != 4 or result.itemsize != 2 or not result.is_cuda or not result.is_contiguous():
            continue
        usual = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
        stride, padding, dilation, groups = (_pair(given.get(name, value)) for name, value in usual.items())
        if window == stride != (1, 1) and (padding, dilation, groups) == ((0, 0), (1, 1), (1, 1)):
            replace(node, on_patches, given["input"], given["weight"], given.get("bias"))


def _pair(given: object) -> tuple[object, ...]:
    return tuple(given) if isinstance(given, list | tuple) else (given, given)


def on_patches(image: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (batch, channels, height, width), (down, across) = image.shape, weight.shape[2:]
    rows, columns = height // down, width // across
    patches = image[..., : rows * down, : columns * across].reshape(
        batch, channels, rows, down, columns, across
    )
    patches = patches.permute(0, 2, 4, 1, 3, 5).reshape(batch, rows, columns, -1)
    return functional.linear(patches, weight.flatten(1), bias).permute(0, 3, 1, 2).contiguous()
