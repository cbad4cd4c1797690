"""The prefix block cache: a causal text encoder computes only what follows the longest cached prefix."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from holdover.exact.cache import COMPILED, Access, Budgeted, ExactCache, Scope
from holdover.exact.disk import Disk, Tensors
from holdover.exact.fingerprint import version_1_key
from holdover.exact.keys import Unkeyable, digest
from holdover.exact.memo import RANDOM
from holdover.exact.tiers import Found, Tiers
from holdover.exact.weights import Weights
from holdover.pipeline.devices import random_state, timed
from holdover.pipeline.hooks import Args, Forward, Kwargs
from holdover.pipeline.parts import models
from holdover.pipeline.values import nbytes
from holdover.prefix import migration
from holdover.prefix.causal import Decoder, find_decoder, first_tokens, named_inputs, resume, tokens_and_media
from holdover.prefix.chain import BlockChain
from holdover.prefix.loading import LayerLoad, LoadError
from holdover.settings import GIB, MIB, Bytes

SUFFIX = ".block-v2.safetensors"
Layers = list[list[Tensor]]  # each layer's K and V, and then the hidden states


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
    name: str
    weights: Weights
    decoder: Decoder
    forward: Forward
    inputs: Kwargs
    ids: Tensor


class PrefixCache(ExactCache):
    """An entry is one block of every layer. Hits and misses count blocks."""

    def __init__(self, settings: Prefix) -> None:
        super().__init__(settings)
        self.settings = settings
        disk = None
        if settings.disk is not None:
            disk = Disk(settings.disk, SUFFIX, settings.disk_budget, older=[migration.SUFFIX])
        self.tiers = Tiers(settings.budget, settings.host_budget, disk, write_through=True)
        self.store = self.tiers.device
        self._has_old_blocks = disk is not None and migration.has_old_blocks(disk)
        self._old_keys: dict[bytes, bytes] = {}  # the encoder's version 1 key, by its present one
        self._hits_by_tier: Counter[str] = Counter()
        self._latest_load: dict[str, Any] = {}

    def install(self, scope: Scope) -> None:
        encoders = {name: model for name, model in models(scope.pipe).items() if name.startswith("text_encoder")}
        if not encoders:
            self.step_aside("the pipeline has no text encoder")
        for name, encoder in encoders.items():
            try:
                if scope.survey.is_compiled(encoder):
                    raise Unkeyable(COMPILED)
                self._hook(scope, name, encoder, find_decoder(encoder))
            except Unkeyable as reason:
                self.step_aside(f"{name}: {reason}")

    def _hook(self, scope: Scope, name: str, encoder: nn.Module, decoder: Decoder) -> None:
        # A vision-language model hands its decoder embeddings, so the token ids are caught on the way in.
        outer: dict[str, Tensor | None] = {}

        def catch_ids(forward: Forward, args: Args, kwargs: Kwargs) -> Any:
            outer["ids"] = args[0] if args else kwargs.get("input_ids")
            try:
                return forward(*args, **kwargs)
            finally:
                outer.clear()

        def decode(forward: Forward, args: Args, kwargs: Kwargs) -> Any:
            try:
                inputs = named_inputs(decoder, args, kwargs)
                ids = inputs.get("input_ids", outer.get("ids"))
                embeds = inputs.get("inputs_embeds")
                if ids is None or (embeds is not None and embeds.shape[:2] != ids.shape):
                    raise Unkeyable("the call has no token ids to match")
                request = _Request(name, scope.encoder(name, encoder, ids.device), decoder, forward, inputs, ids)
                chains = self._chains(request, request.weights.key(name))
            except Unkeyable as reason:
                self.step_aside(f"{name}: {reason}")
            else:
                return self._encode(scope, request, chains)
            return forward(*args, **kwargs)

        scope.intercept_model(decoder, decode)
        scope.intercept_model(encoder, catch_ids)

    def _chains(self, request: _Request, encoder_key: bytes) -> list[list[bytes]]:
        """The block keys of each prompt."""
        every_layer = request.inputs.get("output_hidden_states", request.decoder.config.output_hidden_states)
        model = digest(encoder_key, bool(every_layer))
        prompts = [
            tokens_and_media(request.decoder, request.inputs, request.ids, row) for row in range(len(request.ids))
        ]
        return [BlockChain(model, self.settings.block_size).extend(*prompt) for prompt in prompts]

    def _adopt_old_blocks(self, disk: Disk, request: _Request, chains: list[list[bytes]]) -> None:
        weights = request.weights
        key = weights.key(request.name)
        if key not in self._old_keys:
            self._old_keys[key] = version_1_key(weights.modules[request.name], request.ids.device, weights.portable)
        size = self.settings.block_size

        def first_block(row: int) -> Tensors:
            _, layers = self._resume(request._replace(inputs=first_tokens(request.inputs, size)), [[]])
            return _cut(layers, row, 0, size)

        for row, old_chain in enumerate(self._chains(request, self._old_keys[key])):
            migration.adopt(disk, old_chain, chains[row], functools.partial(first_block, row))

    def _find(self, chain: list[bytes]) -> list[Found]:
        found = (self.tiers.find(key.hex()) for key in chain)
        return [each for each in itertools.takewhile(bool, found) if each is not None]

    def _encode(self, scope: Scope, request: _Request, chains: list[list[bytes]]) -> Any:
        size = self.settings.block_size
        device = request.ids.device
        if self._has_old_blocks and self.tiers.disk is not None:
            with self._tolerating_disk_errors():
                self._adopt_old_blocks(self.tiers.disk, request, chains)
        found = [self._find(chain) for chain in chains]
        # The whole batch resumes at one place, and leaves at least one token to compute.
        reused = min(*map(len, found), (request.ids.shape[1] - 1) // size)
        random = random_state(device)
        waited = device if scope.profile else None
        try:
            (output, layers), seconds = timed(lambda: self._resume(request, [row[:reused] for row in found]), waited)
        except (LoadError, TimeoutError) as error:
            self.step_aside(f"{request.name}: {error}; the prefix was recomputed")
            for key in itertools.chain(*(chain[:reused] for chain in chains)):
                self.tiers.discard(key.hex())
            reused = 0
            (output, layers), seconds = timed(lambda: self._resume(request, [[]]), waited)
        try:
            if random != random_state(device):
                raise Unkeyable(RANDOM)
            request.weights.check_unchanged(request.name)
        except Unkeyable as reason:
            self.step_aside(f"{request.name}: {reason}")
            return output
        seconds_a_block = seconds * size / (request.ids.numel() - reused * size * len(chains))
        for row, chain in enumerate(chains):
            self.hits += reused
            self.misses += len(chain) - reused
            self._hits_by_tier.update(each.tier for each in found[row][:reused])
            if chain:
                block_bytes = self._keep_blocks(chain, layers, row)
                self.trace.append(
                    Access(request.name, scope.step(), tuple(chain), reused, block_bytes, seconds_a_block)
                )
        if not any(chains):
            self.step_aside(f"{request.name}: a prompt is shorter than one block of {size} tokens")
        return output

    @contextlib.contextmanager
    def _tolerating_disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.step_aside(f"blocks could not be written to disk: {error.strerror or error}")

    def _keep_blocks(self, chain: list[bytes], layers: Layers, row: int) -> int:
        """Returns the bytes of one block."""
        size = self.settings.block_size
        names = [key.hex() for key in chain]
        blocks = [(name, self.store.get(name) or _cut(layers, row, at * size, size)) for at, name in enumerate(names)]
        with self._tolerating_disk_errors():
            self.tiers.keep(blocks)
        return nbytes(blocks[0][1])

    def _resume(self, request: _Request, found: list[list[Found]]) -> tuple[Any, Layers]:
        device = request.ids.device
        start = len(found[0]) * self.settings.block_size
        run = functools.partial(resume, request.decoder, request.forward, request.inputs, start)

        def gather(layer: int) -> Tensor:
            rows = [[each.entry[str(layer)].to(device, non_blocking=True) for each in row] for row in found]
            return torch.stack([torch.cat(row, dim=-2) for row in rows])

        if all(each.tier == "device" for row in found for each in row):
            return run(gather)
        load = LayerLoad(gather, len(request.decoder.layers) + 1, device)
        try:
            return run(functools.partial(load.wait, timeout=self.settings.timeout))
        finally:
            load.cancel()
            self._latest_load = {"load_hidden": load.hidden, "load_times": [asdict(times) for times in load.times]}

    def figures(self) -> dict[str, Any]:
        figures: dict[str, Any] = {"host_bytes": self.tiers.host.bytes, "hits_by_tier": dict(self._hits_by_tier)}
        if self.tiers.disk is not None:
            figures["disk_bytes"] = self.tiers.disk.held
        return figures | self._latest_load

    def close(self) -> None:
        super().close()
        self.tiers.host.clear()


def _cut(layers: Layers, row: int, start: int, size: int) -> Tensors:
    return {
        str(index): torch.stack([tensor[row, ..., start : start + size, :] for tensor in layer])
        for index, layer in enumerate(layers)
    }
