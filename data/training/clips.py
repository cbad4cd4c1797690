"""Generated clips of one coloured shape in motion, and a reader that says what a clip shows."""

import itertools
import math

import torch
from torch import Tensor

SIZE = 64
COLOURS = {
    "red": (0.95, 0.2, 0.2),
    "green": (0.2, 0.85, 0.3),
    "blue": (0.25, 0.45, 1.0),
    "yellow": (0.95, 0.9, 0.2),
    "purple": (0.8, 0.3, 0.95),
    "white": (0.95, 0.95, 0.95),
}
SHAPES = ("circle", "square", "triangle")
DIRECTIONS = {"left": (-1.0, 0.0), "right": (1.0, 0.0), "up": (0.0, -1.0), "down": (0.0, 1.0)}
SCENES = list(itertools.product(COLOURS, SHAPES, DIRECTIONS))
Scene = tuple[str, str, str]


def prompt(scene: Scene) -> str:
    return "a {} {} moves {}".format(*scene)


def coverage(shape: str, centres: Tensor, radius: float) -> Tensor:
    """Anti-aliased masks (frames, height, width) on a canvas that wraps round. Shapes of one radius have equal area."""
    offsets = (torch.arange(SIZE) + 0.5 - centres[:, :, None] + SIZE / 2) % SIZE - SIZE / 2
    x = offsets[:, 0, None, :]
    y = offsets[:, 1, :, None]
    if shape == "circle":
        distance = (x**2 + y**2).sqrt() - radius
    elif shape == "square":
        distance = torch.maximum(x.abs(), y.abs()) - 0.886 * radius
    else:
        distance = torch.maximum(0.866 * x.abs() - 0.5 * y, y) - 0.778 * radius
    return (0.5 - distance / 1.5).clamp(0, 1)


def render(scene: Scene, frames: Tensor) -> Tensor:
    """The given frame numbers of a clip (3, frames, height, width) in [-1, 1], drawn from torch's global seed."""
    colour, shape, direction = scene
    heading = torch.tensor(DIRECTIONS[direction])
    start = SIZE / 2 - 10 * heading + (torch.rand(2) - 0.5) * (24 - 14 * heading.abs())
    centres = start + frames[:, None] * heading * (2.5 + torch.rand(()))
    mask = coverage(shape, centres, 10 + 3 * float(torch.rand(())))
    top, bottom = 0.04 + 0.24 * torch.rand(2, 3, 1, 1, 1)
    background = torch.lerp(top, bottom, torch.linspace(0, 1, SIZE)[:, None])
    return torch.lerp(background, torch.tensor(COLOURS[colour]).view(3, 1, 1, 1), mask) * 2 - 1


def read(video: Tensor) -> Scene | None:
    """What a clip (frames, height, width, 3) in [0, 1] shows, or None unless every frame holds one clean shape."""
    mask = (video.amax(-1) > 0.55).float()
    area = mask.sum((1, 2))
    if area.min() < 150:
        return None
    turn = torch.polar(torch.ones(SIZE), (torch.arange(SIZE) + 0.5) * 2 * math.pi / SIZE)
    profiles = torch.stack([mask.sum(1), mask.sum(2)], 1)
    centres = (profiles * turn).sum(-1).angle() * SIZE / (2 * math.pi)
    templates = torch.stack([coverage(s, centres, math.sqrt(area.mean() / math.pi)) for s in SHAPES])
    overlap = torch.minimum(templates, mask).sum((2, 3)) / torch.maximum(templates, mask).sum((2, 3))
    shape = int(overlap.mean(1).argmax())
    moves = (centres.diff(dim=0) + SIZE / 2) % SIZE - SIZE / 2
    progress = moves @ torch.tensor(list(DIRECTIONS.values())).T
    direction = int(progress.mean(0).argmax())
    if overlap[shape].min() < 0.75 or progress[:, direction].mean() < 1.5:
        return None
    colour = int((torch.tensor(list(COLOURS.values())) - video[mask > 0].mean(0)).norm(dim=1).argmin())
    return list(COLOURS)[colour], SHAPES[shape], list(DIRECTIONS)[direction]
