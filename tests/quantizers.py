"""Real quantizers, each applied in place to the linear layers of a module."""

import warnings

import pytest
import torch
from torch import nn


def torchs_own(module):
    with warnings.catch_warnings(action="ignore"):  # it is deprecated, and still widely used
        torch.ao.quantization.quantize_dynamic(module, {nn.Linear}, inplace=True)


def torchao(module):
    quantization = pytest.importorskip("torchao.quantization")
    with warnings.catch_warnings(action="ignore"):
        quantization.quantize_(module, quantization.Int8WeightOnlyConfig())


def quanto(module):
    with warnings.catch_warnings(action="ignore"):
        library = pytest.importorskip("optimum.quanto")
        library.quantize(module, weights=library.qint8)
        library.freeze(module)


def gguf(module):
    """As diffusers loads a file. Its bfloat16 type suits layers that are narrower than a block of the others."""
    library = pytest.importorskip("gguf")
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    kind = library.GGMLQuantizationType.BF16
    for name, linear in list(module.named_modules()):
        if type(linear) is nn.Linear:
            packed = GGUFLinear(linear.in_features, linear.out_features, compute_dtype=torch.float32)
            raw = library.quantize(linear.weight.detach().numpy(), kind)
            packed.weight = GGUFParameter(torch.from_numpy(raw), quant_type=kind)
            packed.bias = linear.bias
            module.set_submodule(name, packed.eval())


ALL = [torchs_own, torchao, quanto, gguf]
