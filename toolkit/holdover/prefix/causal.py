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
from holdover.prefix.chain import Media

_SEQUENCES = ("input_ids", "inputs_embeds", "position_ids", "attention_mask")


def find_decoder(encoder: nn.Module) -> Any:
    """The stack of causal layers in a text encoder. Raises `Unkeyable` if it cannot resume after a prefix."""
    decoder: Any = next((m for m in encoder.modules() if {"embed_tokens", "layers"} <= m._modules.keys()), None)
    causal = [] if decoder is None else [m.is_causal for m in decoder.modules() if hasattr(m, "is_causal")]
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


def named_inputs(decoder: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The call's arguments by name. Raises `Unkeyable` if it cannot be resumed part-way."""
    names = list(inspect.signature(type(decoder).forward).parameters)[1:]
    inputs = {name: value for name, value in [*zip(names, args, strict=False), *kwargs.items()] if value is not None}
    for name, value in inputs.items():
        if not (isinstance(value, Tensor) if name in _SEQUENCES else isinstance(value, bool)):
            raise Unkeyable(f"it cannot resume after a prefix when it is given {name}")
    if inputs.get("output_attentions", decoder.config.output_attentions) or inputs.get("is_causal") is False:
        raise Unkeyable("the call asks for attention maps or for bidirectional attention")
    if (mask := inputs.get("attention_mask")) is not None:
        if mask.ndim != 2:
            raise Unkeyable("the call has a custom attention mask")
        if (mask[:, 1:] > mask[:, :-1]).any():
            raise Unkeyable("the prompts are padded on the left, which shifts the prefix")
    return inputs


def tokens_and_media(decoder: Any, inputs: dict[str, Any], ids: Tensor, row: int) -> tuple[list[Any], list[Media]]:
    """One prompt without its padding. Media are the runs of embeddings that are not those of their tokens."""
    length = int(inputs["attention_mask"][row].sum()) if "attention_mask" in inputs else ids.shape[1]
    tokens, media = ids[row, :length].tolist(), []
    if (positions := inputs.get("position_ids")) is not None:
        given = positions[..., min(row, positions.shape[-2] - 1), :length].reshape(-1, length).T.tolist()
        tokens = [
            token if set(at) == {i} else (token, at) for i, (token, at) in enumerate(zip(tokens, given, strict=True))
        ]
    if "inputs_embeds" in inputs:
        embeds, offset = inputs["inputs_embeds"][row, :length], 0
        for foreign, run in itertools.groupby((embeds != decoder.embed_tokens(ids[row, :length])).any(-1).tolist()):
            size = len(list(run))
            if foreign:
                media.append(Media(content(embeds[offset : offset + size]), offset, size))
            offset += size
    return tokens, media


class _ResumedLayer(DynamicLayer):
    """Knows the prefix's length at once, and waits for its K and V only when attention needs them."""

    def __init__(self, length: int, fetch: Callable[[], Tensor]) -> None:
        super().__init__()
        self._length, self._fetch = length, fetch

    def get_seq_length(self) -> int:
        return super().get_seq_length() if self.is_initialized else self._length

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._length and not self.is_initialized:
            self.lazy_initialization(keys, values)
            self.keys, self.values = self._fetch().unbind(1)
        return super().update(keys, values, *args, **kwargs)


def resume(
    decoder: Any, forward: Callable[..., Any], inputs: dict[str, Any], start: int, fetch: Callable[[int], Tensor]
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
    output = type(output)(**{**fields, "last_hidden_state": hidden[0], "hidden_states": tuple(hidden[1:]) or None})
    return output if inputs.get("return_dict", True) else output.to_tuple(), [*states, hidden]
