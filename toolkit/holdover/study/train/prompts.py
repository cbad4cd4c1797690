"""Prompts to train on, when the user gives none."""

import json
import random
from collections.abc import Iterable, Sequence
from importlib.resources import files

from holdover.pipeline.private import Pipeline
from holdover.study.calls import Call

_DRAWS = 1024  # from each source
_MOST_UNKNOWN = 0.2  # of a prompt's tokens


def prompts_of(calls: Iterable[Call]) -> list[str]:
    given = [call.kwargs.get("prompt") for call in calls]
    every = [each for prompt in given for each in (prompt if isinstance(prompt, list | tuple) else [prompt])]
    return [prompt for prompt in every if isinstance(prompt, str)]


def _stock(draw: random.Random) -> list[str]:
    parts = json.loads(files("holdover.data").joinpath("stock.json").read_text(encoding="utf-8"))
    return ["{} {}, {}".format(*map(draw.choice, parts)) for _ in range(_DRAWS)]


def _splice(draw: random.Random, prompts: Sequence[str]) -> str:
    """The beginning of one prompt, the middle of another and the end of a third."""
    cuts = [0, *sorted([draw.random(), draw.random()]), 1]
    spliced = []
    for at in range(3):
        words = draw.choice(prompts).split()
        spliced += words[round(cuts[at] * len(words)) : round(cuts[at + 1] * len(words))]
    return " ".join(spliced)


def _knows(pipe: Pipeline, prompt: str) -> bool:
    for tokenizer in (part for part in vars(pipe).values() if hasattr(part, "tokenize")):
        tokens = tokenizer.convert_tokens_to_ids(tokenizer.tokenize(prompt))
        if tokens.count(tokenizer.unk_token_id) > _MOST_UNKNOWN * len(tokens):
            return False
    return True


def varied(pipe: Pipeline, own: Sequence[str]) -> list[str]:
    """Splices of the user's prompts, and a stock of others if the model's vocabulary covers it."""
    if not own:
        return []
    draw = random.Random(0)
    stock = _stock(draw)
    splices = [_splice(draw, own) for _ in range(_DRAWS)]
    return [*splices, *stock] if _knows(pipe, stock[0]) else splices


def training_prompts(
    pipe: Pipeline, fit: Sequence[Call], test: Sequence[Call], given: Sequence[str] | None
) -> list[str]:
    """None of them is a test call's. Without any, training varies only the seeds of the calls to fit on."""
    own = prompts_of(fit)
    if given is not None and not own:
        raise ValueError('prompts= needs calls that have a "prompt". Leave it out, and training varies their seeds.')
    scored = {tuple(prompt.casefold().split()) for prompt in prompts_of(test)}
    every = varied(pipe, own) if given is None else [*own, *given]
    return [prompt for prompt in every if tuple(prompt.casefold().split()) not in scored]
