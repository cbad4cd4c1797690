"""Generated pictures: one shape in front of overlapping discs, whose sizes follow a power law as in photographs."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

import clips

SIZE = 32
GROUNDS = {
    "grass": (0.25, 0.5, 0.2),
    "sand": (0.75, 0.62, 0.4),
    "water": (0.15, 0.35, 0.55),
    "stones": (0.45, 0.45, 0.45),
    "leaves": (0.6, 0.3, 0.12),
    "coal": (0.15, 0.13, 0.15),
}
WORDS = ["a", "on", *clips.COLOURS, *clips.SHAPES, *GROUNDS]
SCENES = list(itertools.product(clips.COLOURS, clips.SHAPES, GROUNDS))
_DISCS = 14


def prompt(scene: clips.Scene) -> str:
    return "a {} {} on {}".format(*scene)


def _shaded(colour: Tensor) -> Tensor:
    slope = 0.15 * torch.randn(2)
    ramp = torch.linspace(-1, 1, clips.SIZE)
    return colour.view(3, 1, 1) * (1 + slope[0] * ramp + slope[1] * ramp[:, None])


def render(scene: clips.Scene) -> Tensor:
    """A picture (3, height, width) in [-1, 1], drawn from torch's global seed."""
    colour, shape, ground = scene
    tint = torch.tensor(GROUNDS[ground])
    canvas = _shaded(tint)
    radii = 5 / torch.rand(_DISCS).clamp_min(0.04).sqrt()
    for radius in radii.sort(descending=True).values.tolist():
        own = tint * (0.5 + torch.rand(())) + 0.04 * torch.randn(3)
        canvas = torch.lerp(canvas, _shaded(own), clips.coverage("circle", clips.SIZE * torch.rand(1, 2), radius))
    mask = clips.coverage(shape, 20 + 24 * torch.rand(1, 2), 10 + 7 * float(torch.rand(())))
    canvas = torch.lerp(canvas, _shaded(torch.tensor(clips.COLOURS[colour])), mask)
    return F.adaptive_avg_pool2d(canvas.clamp(0, 1), SIZE) * 2 - 1
