"""A digest of a model's config, public options and weights, by which saved files name it.

Study folders are filed under it, as are version 1 tables and prefix blocks, so it must never change. It does not
cover all of a model's state, so whatever it finds is checked before it is used.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from holdover.exact.checksums import checksums
from holdover.exact.keys import SCALARS, digest, is_plain
from holdover.exact.state import adapter_switches
from holdover.pipeline import private
from holdover.pipeline.devices import numerics
from holdover.pipeline.parts import is_adapted
from holdover.pipeline.placement import held_weights


def _is_simple(value: object) -> bool:
    if isinstance(value, dict):
        return _is_simple(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_simple, value))
    return isinstance(value, SCALARS)


def _options(holder: object) -> dict[str, object]:
    public = {name: value for name, value in vars(holder).items() if name[0] != "_"}
    left_out = ("name_or_path", "scaling")
    return {name: value for name, value in public.items() if name not in left_out and _is_simple(value) and value}


def _settings(part: nn.Module) -> str:
    found = [type(part).__name__, _options(part), private.attention_implementation(part)]
    processor = getattr(part, "processor", None) if "to_q" in private.children(part) else None
    if processor is not None:
        found += [type(processor).__name__, _options(processor), str(private.attention_backend(processor))]
    return repr(found)


def _config(model: nn.Module) -> dict[str, object]:
    config = private.model_config(model)
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, dict):
        return {}
    return {name: value for name, value in config.items() if name[0] != "_" and _is_simple(value)}


def adapter_layers(model: nn.Module) -> list[nn.Module]:
    return [part for part in model.modules() if is_adapted(part)]


class Fingerprint(NamedTuple):
    whole: bytes
    weights: bytes


def fingerprint(model: nn.Module, portable: bool) -> Fingerprint:
    parts = dict(model.named_modules())
    weights: list[tuple[str, tuple[int, ...], tuple[int, ...], torch.dtype, bytes | None]] = []
    batch: list[tuple[str, Tensor]] = []

    def read_batch() -> None:
        readable = [tensor.data for _, tensor in batch if is_plain(tensor.data)]
        sums = iter(checksums(readable, portable))
        for name, tensor in batch:
            checksum = next(sums) if is_plain(tensor.data) else None
            weights.append((name, tuple(tensor.shape), tensor.stride(), tensor.dtype, checksum))
        batch.clear()

    for named in held_weights(parts, chained=False):  # saved work is named without those
        batch.append(named)
        if len(batch) == 32:  # weights that are offloaded to disk may not fit in memory together
            read_batch()
    read_batch()
    whole = digest(_config(model), "".join(map(_settings, parts.values())), repr(weights))
    return Fingerprint(whole, digest(weights))


def version_1_key(module: nn.Module, device: torch.device, portable: bool) -> bytes:
    """The key under which version 1 tables and prefix blocks hold a module's results."""
    switches = adapter_switches(adapter_layers(module))
    return digest(fingerprint(module, portable).whole, digest(numerics(device)), switches or None)
