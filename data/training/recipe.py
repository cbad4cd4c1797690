"""What the training scripts have in common."""

import time
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast


def orthogonalise(update: Tensor) -> Tensor:
    """Muon's Newton-Schulz iteration, in float32: `torch.optim.Muon` uses bfloat16, which most CPUs emulate slowly."""
    tall = update.shape[0] > update.shape[1]
    x = F.normalize(update.T if tall else update, dim=(0, 1))
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x.T if tall else x


def optimise(model: nn.Module, loss: Callable[[], Tensor], steps: int, rate: float) -> None:
    """Muon on the hidden matrices and Adam on the rest, with a warm-up and a linear decay."""
    hidden = {
        p: torch.zeros_like(p)
        for name, p in model.named_parameters()
        if p.ndim > 1 and min(p.flatten(1).shape) >= 32 and "shared" not in name
    }
    adam = torch.optim.Adam([p for p in model.parameters() if p not in hidden], betas=(0.9, 0.98))
    start = time.monotonic()
    total = 0.0
    for step in range(1, steps + 1):
        now = rate * min(step / 50, 1, (steps + 1 - step) / (0.7 * steps))
        model.zero_grad()
        value = loss()
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.param_groups[0]["lr"] = now
        adam.step()
        for p, momentum in hidden.items():
            if p.grad is not None:
                update = p.grad.lerp(momentum.lerp_(p.grad, 0.05), 0.95).flatten(1)
                scale = 0.2 * max(update.shape) ** 0.5
                p.data.mul_(1 - 0.02 * now).sub_(orthogonalise(update).reshape(p.shape), alpha=now * scale)
        total += value.item()
        if step % 100 == 0:
            print(f"step {step}  loss {total / 100:.5f}  {time.monotonic() - start:.0f} s", flush=True)
            total = 0.0


def word_tokenizer(words: Iterable[str], **options: int) -> PreTrainedTokenizerFast:
    vocabulary = {word: index for index, word in enumerate(["<pad>", "</s>", "<unk>", *words])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.normalizer = normalizers.Lowercase()
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, **special, **options)
