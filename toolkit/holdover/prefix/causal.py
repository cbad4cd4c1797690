"""What the prefix cache needs to know of transformers' causal language models."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer

from holdover.exact.keys import Unkeyable, content
from holdover.pipeline.hooks import Args, Forward, Kwargs
from holdover.pipeline.parts import named_arguments
from holdover.pipeline.private import children
from holdover.prefix.chain import Media

Decoder = Any  # transformers' decoders share their attributes, but no class
_SEQUENCES = ("input_ids", "inputs_embeds", "position_ids", "attention_mask")


def find_decoder(encoder: nn.Module) -> Decoder:
    """The stack of causal layers in a text encoder. Raises `Unkeyable` if it cannot resume after a prefix."""
    stacks = (part for part in encoder.modules() if {"embed_tokens", "layers"} <= children(part).keys())
    decoder: Decoder = next(stacks, nn.Module())
    causal = [part.is_causal for part in decoder.modules() if hasattr(part, "is_causal")]
    if not causal or not all(causal) or not getattr(decoder.config, "is_causal", True):
        raise Unkeyable("it is not a causal language model, so later tokens may change the prefix's states")
    config = decoder.config
    if getattr(config, "use_bidirectional_attention", None):
        raise Unkeyable("its attention is bidirectional, so later tokens change the prefix's states")
    kinds = set(getattr(config, "layer_types", None) or ())
    if kinds - {"full_attention", "sliding_attention"} or getattr(config, "num_kv_shared_layers", None):
        raise Unkeyable("some of its layers keep a state other than their own K and V")
    if any(kind in repr(getattr(config, "rope_parameters", None)) for kind in ("dynamic", "longrope")):
        raise Unkeyable("its position encoding depends on the sequence's length")
    return decoder


def cache_argument(decoder: nn.Module) -> str:
    """transformers renamed `past_key_values` within the versions that we support."""
    return "cache" if "cache" in inspect.signature(type(decoder).forward).parameters else "past_key_values"


def named_inputs(decoder: Decoder, args: Args, kwargs: Kwargs) -> Kwargs:
    """The call's arguments by name. Raises `Unkeyable` if it cannot be resumed part-way."""
    inputs = {name: value for name, value in named_arguments(decoder, args, kwargs).items() if value is not None}
    for name, value in inputs.items():
        if not isinstance(value, Tensor if name in _SEQUENCES else bool):
            raise Unkeyable(f"it cannot resume after a prefix when it is given {name}")
    if inputs.get("output_attentions", decoder.config.output_attentions) or inputs.get("is_causal") is False:
        raise Unkeyable("the call asks for attention maps or for bidirectional attention")
    if (mask := inputs.get("attention_mask")) is not None:
        if mask.ndim != 2:
            raise Unkeyable("the call has a custom attention mask")
        if (mask[:, 1:] > mask[:, :-1]).any():
            raise Unkeyable("the prompts are padded on the left, which shifts the prefix")
    return inputs


def tokens_and_media(decoder: Decoder, inputs: Kwargs, ids: Tensor, row: int) -> tuple[list[object], list[Media]]:
    """One prompt without its padding. A token that is not at its usual position comes with the one it has."""
    length = int(inputs["attention_mask"][row].sum()) if "attention_mask" in inputs else ids.shape[1]
    tokens: list[object] = list(ids[row, :length].tolist())
    if "position_ids" in inputs:
        positions = inputs["position_ids"]
        own = positions[..., min(row, positions.shape[-2] - 1), :length]
        for index, given in enumerate(own.reshape(-1, length).T.tolist()):
            if set(given) != {index}:
                tokens[index] = (tokens[index], given)
    if "inputs_embeds" not in inputs:
        return tokens, []
    return tokens, _media(inputs["inputs_embeds"][row, :length], decoder.embed_tokens(ids[row, :length]))


def _media(embeds: Tensor, of_tokens: Tensor) -> list[Media]:
    """The runs of embeddings that are not those of their tokens."""
    media = []
    offset = 0
    for is_foreign, run in itertools.groupby((embeds != of_tokens).any(-1).tolist()):
        size = len(list(run))
        if is_foreign:
            media.append(Media(content(embeds[offset : offset + size]), offset, size))
        offset += size
    return media


def first_tokens(inputs: Kwargs, count: int) -> Kwargs:
    """The same call, on the beginning of its prompts."""
    cut = {name: inputs[name][..., :count] for name in _SEQUENCES if name in inputs}
    if "inputs_embeds" in inputs:
        cut["inputs_embeds"] = inputs["inputs_embeds"][:, :count]
    return inputs | cut


class _ResumedLayer(DynamicLayer):
    """Knows the prefix's length at once, and waits for its K and V only when attention needs them."""

    def __init__(self, length: int, fetch: Callable[[], Tensor]) -> None:
        super().__init__()
        self._length = length
        self._fetch = fetch

    def get_seq_length(self) -> int:
        return super().get_seq_length() if self.is_initialized else self._length

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._length and not self.is_initialized:
            self.lazy_initialization(keys, values)
            self.keys, self.values = self._fetch().unbind(1)
        return super().update(keys, values, *args, **kwargs)


def resume(
    decoder: Decoder, forward: Forward, inputs: Kwargs, start: int, fetch: Callable[[int], Tensor]
) -> tuple[Any, list[list[Tensor]]]:
    """Compute the tokens from `start` on. `fetch(i)` gives the prefix's K and V at layer i, then its hidden states.

    Returns the output for the whole sequence, and its states in the order that `fetch` gives them.
    """
    cache = DynamicCache()
    cache.layers = [_ResumedLayer(start, functools.partial(fetch, layer)) for layer in range(len(decoder.layers))]
    name = "input_ids" if "input_ids" in inputs else "inputs_embeds"
    positions = inputs.get("position_ids", torch.arange(inputs[name].shape[1], device=inputs[name].device)[None])
    rest = {name: inputs[name][:, start:], "position_ids": positions[..., start:], cache_argument(decoder): cache}
    output = forward(**{**inputs, **rest, "use_cache": True, "return_dict": True})
    hidden = [output.last_hidden_state, *(output.hidden_states or ())]
    if start:
        hidden = [torch.cat(pair, dim=1) for pair in zip(fetch(len(cache.layers)).unbind(1), hidden, strict=True)]
    states = [[layer.keys, layer.values] for layer in cache.layers]
    plain = DynamicCache(map(tuple, states)) if inputs.get("use_cache", decoder.config.use_cache) else None
    fields = {field: plain if value is cache else value for field, value in output.items()}
    fields["last_hidden_state"] = hidden[0]
    fields["hidden_states"] = tuple(hidden[1:]) or None
    whole = type(output)(**fields)
    if not inputs.get("return_dict", True):
        whole = whole.to_tuple()
    return whole, [*states, hidden]
