"""Which model a policy is running on, cheaply enough to ask in every call.

The answer holds across machines, offloading, memory layouts, fused projections and a cast to bfloat16.
"""

import functools
import hashlib
from collections import defaultdict

import torch
from torch import Tensor, nn

from holdover.exact.keys import digest, is_plain, unpacked
from holdover.pipeline import private
from holdover.pipeline.overview import Overview
from holdover.pipeline.parts import denoisers, is_adapted, step_models
from holdover.pipeline.placement import held_weights
from holdover.pipeline.targets import Parts

Sample = tuple[bytes, list[str]]  # of a model's weights, and its options

_SAMPLE = 16  # values from each weight. Training and LoRA merges move nearly all of them
_FREEU = ("s1", "s2", "b1", "b2")
_FUSED = ("to_qkv", "to_kv", "to_added_qkv", "to_added_kv")


def _is_size(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_size, value))
    return type(value) is int


def architecture(pipe: private.Pipeline) -> dict[str, str]:
    """Each denoiser's class, under its name, and the sizes in its config."""
    found = {}
    for part, denoiser in denoisers(pipe).items():
        model = private.unwrap(denoiser)
        found[part] = type(model).__name__
        config = getattr(model, "config", None)
        for name, value in config.items() if isinstance(config, dict) else ():
            is_default_size = name.startswith("sample_")
            if _is_size(value) and not is_default_size:
                found[f"{part}.{name}"] = str(list(value) if isinstance(value, tuple) else value)
    return found


@functools.lru_cache(4096)
def _diagonal(shape: tuple[int, ...], stride: tuple[int, ...]) -> tuple[tuple[int], tuple[int]]:
    """The size and stride of a line across a weight's first two axes that are longer than one."""
    axes = [(length, step) for length, step in zip(shape, stride, strict=True) if length != 1][:2]
    count = min([_SAMPLE, *(length for length, _ in axes)]) if axes and all(shape) else int(all(shape))
    return (count,), (sum(length // max(count, 1) * step for length, step in axes),)


def _sample(weights: list[Tensor]) -> list[bytes]:
    """Each sample's bytes in bfloat16, with one wait for each device and dtype."""
    groups = defaultdict(list)
    for line in weights:
        groups[line.device, line.dtype].append(line)
    samples = []
    for lines in groups.values():
        data = torch.cat(lines).cpu().bfloat16().view(torch.uint8).numpy().tobytes()
        start = 0
        for line in lines:
            end = start + 2 * line.numel()
            samples.append(data[start:end])
            start = end
    return samples


def _options(part: nn.Module) -> list[str]:
    """Those that change the picture: real numbers such as an IP-Adapter's scale, FreeU's, and padding."""
    attributes = vars(part)
    if type(part).__module__.startswith("torch."):
        padding = attributes.get("padding_mode", "zeros")
        return [] if padding == "zeros" else [padding]
    found = [f"{name}={value}" for name, value in attributes.items() if type(value) is float]
    found += [f"{name}={float(attributes[name])}" for name in _FREEU if type(attributes.get(name)) is int]
    if type(attributes.get("scale")) is list:
        found.append(str(attributes["scale"]))
    return found


def _adapters(layer: private.AdaptedLayer) -> tuple[list[nn.Module], list[str]]:
    """The modules of a PEFT layer's idle adapters, and the scales of the others."""
    active = [] if layer.disable_adapters else layer.active_adapters
    tables = [child for child in layer.children() if isinstance(child, nn.ModuleDict)]
    idle = [module for table in tables for name, module in table.items() if name not in active]
    scales = [f"{float(scale):.6g}" for name, scale in getattr(layer, "scaling", {}).items() if name in active]
    return idle, [f"adapters={scales}"] if scales else []


def _in_use(parts: Parts) -> tuple[Parts, set[str]]:
    """The modules whose weights count, and their options. Fused projections only repeat others."""
    unused: list[nn.Module | None] = []
    options = set()
    for part in parts.values():
        options.update(_options(part))
        inner = private.children(part)
        if "to_k" in inner:
            unused += map(inner.get, _FUSED)
        if inner and is_adapted(part):
            idle, scales = _adapters(part)
            unused += idle
            options.update(scales)
    left_out = {each for module in unused if module is not None for each in module.modules()}
    return {path: part for path, part in parts.items() if part not in left_out}, options


def _model_sample(every_part: Parts) -> Sample | None:
    parts, options = _in_use(every_part)
    lines = []
    for _, weight in held_weights(parts, buffers=False):
        if is_plain(weight):
            line = weight.as_strided(*_diagonal(weight.shape, weight.stride()))
            is_fetched = not isinstance(weight, nn.Parameter)
            lines.append(line.clone() if is_fetched else line)  # a view would keep all of it in memory
        elif weight.is_meta or hasattr(weight, "device_mesh"):
            return None
        else:
            lines += [each.as_strided(*_diagonal(each.shape, each.stride())).clone() for each in unpacked(weight)]
    return b"".join(sorted(_sample(lines))), sorted(options)


@torch.no_grad()
def weight_samples(survey: Overview) -> dict[str, Sample]:
    """A sample of every weight that a step uses, by model. It is empty where they are sharded or cannot be read."""
    samples = {}
    for name, model in step_models(survey.pipe).items():
        sample = None if survey.unreadable else _model_sample(survey.parts(model))
        if sample is None:
            return {}
        samples[name] = sample
    return samples


def weights_digest(samples: dict[str, Sample]) -> str:
    """By the standard library alone, which a stand-alone plan can count on."""
    whole = hashlib.sha256()
    for name, (values, options) in sorted(samples.items()):
        whole.update(repr((name, len(values), options)).encode() + values)
    return whole.hexdigest()[:32]


def is_version_2_digest(weights: str) -> bool:
    return len(weights) == 16


def version_2_digest(samples: dict[str, Sample]) -> str:
    return digest({name: digest(*sample) for name, sample in samples.items()}).hex()[:16]
