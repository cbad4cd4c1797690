"""The prefix block cache: a causal text encoder computes only what follows the longest cached prefix."""

import functools
import itertools
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from holdover.exact.cache import COMPILED, GIB, MIB, Access, Budgeted, Bytes, ExactCache, Scope, random_state, timed
from holdover.exact.disk import Disk
from holdover.exact.encoders import encoder_key
from holdover.exact.keys import Unkeyable, digest
from holdover.exact.tiers import Tiers
from holdover.exact.weights import is_compiled
from holdover.pipeline.hooks import Forward, models
from holdover.pipeline.values import nbytes
from holdover.prefix.causal import find_decoder, named_inputs, resume, tokens_and_media
from holdover.prefix.chain import BlockChain
from holdover.prefix.loading import LayerLoad, LoadError


class Prefix(Budgeted):
    """Reuse a repeated system prompt's states. Equal to rounding, not to the bit."""

    budget: Bytes = 256 * MIB
    host_budget: Bytes = GIB
    disk: str | None = Field(None, min_length=1)
    """A folder that keeps blocks across restarts."""
    disk_budget: Bytes = 8 * GIB
    block_size: int = Field(16, ge=1)
    timeout: float = Field(30.0, gt=0, le=86400)
    """Seconds to wait for a layer before computing instead."""


class _Request(NamedTuple):
    decoder: Any
    forward: Forward
    inputs: dict[str, Any]
    ids: Tensor


class PrefixCache(ExactCache):
    """An entry is one block: each layer's K and V, and then the hidden states. Hits and misses count blocks."""

    def __init__(self, settings: Prefix) -> None:
        super().__init__(settings)
        self.settings = settings
        disk = None if settings.disk is None else Disk(settings.disk, settings.disk_budget)
        self.tiers = Tiers(settings.budget, settings.host_budget, disk)
        self.store = self.tiers.device
        self._load: dict[str, Any] = {}  # figures of the latest load

    def begin(self, scope: Scope) -> None:
        super().begin(scope)
        encoders = {name: model for name, model in models(scope.pipe).items() if name.startswith("text_encoder")}
        if not encoders:
            self.note("the pipeline has no text encoder")
        for name, encoder in encoders.items():
            try:
                if is_compiled(encoder.modules()):
                    raise Unkeyable(COMPILED)
                self._install(scope, name, encoder, find_decoder(encoder))
            except Unkeyable as reason:
                self.note(f"{name}: {reason}")

    def _install(self, scope: Scope, name: str, encoder: Any, decoder: Any) -> None:
        # A vision-language model hands its decoder embeddings, so the token ids are caught on the way in.
        outer: dict[str, Any] = {}

        def catch_ids(forward: Forward, args: Any, kwargs: Any) -> Any:
            outer["ids"] = args[0] if args else kwargs.get("input_ids")
            try:
                return forward(*args, **kwargs)
            finally:
                outer.clear()

        def decode(forward: Forward, args: Any, kwargs: Any) -> Any:
            try:
                inputs = named_inputs(decoder, args, kwargs)
                ids = inputs.get("input_ids", outer.get("ids"))
                if ids is None or ids.shape != inputs.get("inputs_embeds", ids).shape[:2]:
                    raise Unkeyable("the call has no token ids to match")
                every_layer = bool(inputs.get("output_hidden_states", decoder.config.output_hidden_states))
                model = digest(encoder_key(scope, name, encoder, ids.device), every_layer)
            except Unkeyable as reason:
                self.note(f"{name}: {reason}")
            else:
                chains = [
                    BlockChain(model, self.settings.block_size).extend(*tokens_and_media(decoder, inputs, ids, row))
                    for row in range(len(ids))
                ]
                return self._encode(scope, name, _Request(decoder, forward, inputs, ids), chains)
            return forward(*args, **kwargs)

        scope.hooks.intercept(decoder, decode)
        scope.hooks.intercept(encoder, catch_ids)

    def _encode(self, scope: Scope, name: str, request: _Request, chains: list[list[bytes]]) -> Any:
        size, device = self.settings.block_size, request.ids.device
        found: list[list[Any]] = [list(itertools.takewhile(bool, map(self.tiers.find, chain))) for chain in chains]
        # The whole batch resumes at one place, and leaves at least one token to compute.
        reused = min(*map(len, found), (request.ids.shape[1] - 1) // size)
        random, waited = random_state(device), device if scope.profile else None
        try:
            (output, layers), seconds = timed(lambda: self._resume(request, [row[:reused] for row in found]), waited)
        except (LoadError, TimeoutError) as error:
            self.note(f"{name}: {error}; the prefix was recomputed")
            for key in itertools.chain(*(chain[:reused] for chain in chains)):
                self.tiers.discard(key)
            reused = 0
            (output, layers), seconds = timed(lambda: self._resume(request, [[]]), waited)
        if random != random_state(device):
            self.note(f"{name}: it draws random numbers, as dropout does in training mode")
            return output
        for row, chain in enumerate(chains):
            self.hits, self.misses = self.hits + reused, self.misses + len(chain) - reused
            self.tiers.hits.update(tier for tier, _ in found[row][:reused])
            blocks = [(key, self.store.get(key) or _cut(layers, row, i * size, size)) for i, key in enumerate(chain)]
            try:
                self.tiers.keep(blocks)
            except OSError as error:
                self.note(f"blocks could not be written to disk: {error.strerror or error}")
            if blocks:
                each = seconds * size / (request.ids.numel() - reused * size * len(chains))
                self.trace.append(Access(name, scope.step(), tuple(chain), reused, nbytes(blocks[0][1]), each))
        if not any(chains):
            self.note(f"{name}: a prompt is shorter than one block of {size} tokens")
        return output

    def _resume(self, request: _Request, found: list[list[Any]]) -> tuple[Any, list[list[Tensor]]]:
        device, start = request.ids.device, len(found[0]) * self.settings.block_size
        run = functools.partial(resume, request.decoder, request.forward, request.inputs, start)

        def gather(layer: int) -> Tensor:
            rows = [[entry[layer].to(device, non_blocking=True) for _, entry in row] for row in found]
            return torch.stack([torch.cat(row, dim=-2) for row in rows])

        if all(tier == "device" for row in found for tier, _ in row):
            return run(gather)
        load = LayerLoad(gather, len(request.decoder.layers) + 1, device)
        try:
            return run(functools.partial(load.wait, timeout=self.settings.timeout))
        finally:
            load.cancel()
            self._load = {"load_hidden": load.hidden, "load_times": [asdict(times) for times in load.times]}

    def figures(self) -> dict[str, Any]:
        figures: dict[str, Any] = {"host_bytes": self.tiers.host.bytes, "hits_by_tier": dict(self.tiers.hits)}
        if self.tiers.disk is not None:
            figures["disk_bytes"] = self.tiers.disk.held
        return figures | self._load

    def close(self) -> None:
        super().close()
        self.tiers.host.clear()


def _cut(layers: list[list[Tensor]], row: int, start: int, size: int) -> list[Tensor]:
    return [torch.stack([tensor[row, ..., start : start + size, :] for tensor in layer]) for layer in layers]
