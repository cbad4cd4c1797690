"""Which of a denoiser's parameters get offsets, and in what unit each is trained."""

import functools
from typing import Any, NamedTuple

from torch import Tensor, nn

from holdover.pipeline import private
from holdover.pipeline.hooks import Args, Forward, Hooks, Kwargs, locked
from holdover.pipeline.parts import denoisers
from holdover.pipeline.targets import trainable_modules
from holdover.steps.mask import FixedMask
from holdover.steps.offsets import slot_name
from holdover.steps.policy import Trajectory
from holdover.steps.request import Request
from holdover.study.runner import Runner
from holdover.study.train.lessons import Lesson

MOST_VALUES = 2**20  # for each step, which keeps a config small
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Unit(NamedTuple):
    size: int
    spread: float  # of the output for a bias, and of the parameter itself for a norm's weight


def _spread(values: Tensor) -> float:
    return float(values.detach().float().square().mean().sqrt().nan_to_num(0, 0))


def _units(module: nn.Module, output: object) -> dict[str, Unit]:
    units = {}
    for name, value in private.own_tensors(module):
        if not isinstance(value, nn.Parameter) or not value.is_floating_point():
            continue
        if name == "weight" and value.ndim == 1:
            units[name] = Unit(len(value), _spread(value))
        elif name == "bias" and value.ndim == 1 and isinstance(output, Tensor):
            units[name] = Unit(len(value), _spread(output))
        elif "scale_shift_table" in name:
            units[name] = Unit(value.numel(), 1.0)
    if isinstance(module, _LAYERS) and module.bias is None and isinstance(output, Tensor):
        width = module.out_features if isinstance(module, nn.Linear) else module.out_channels
        units["bias"] = Unit(width, _spread(output))
    return units


def _first_and_last(request: Request) -> Trajectory:
    steps = len(request.schedule.timesteps)
    return FixedMask(mask="R".ljust(steps - 1, "S").ljust(steps, "R")).start(steps)


def measure_units(runner: Runner, lesson: Lesson) -> dict[str, Unit]:
    """Of the modules that a call really uses. Past the limit, the widest are left out."""
    found: dict[str, Unit] = {}

    def note(part: str, path: str, module: nn.Module, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        output = forward(*args, **kwargs)
        for name, unit in _units(module, output).items():
            found.setdefault(slot_name(part, path, name), unit)
        return output

    with locked(runner.pipe), Hooks() as hooks:
        survey = runner.survey()
        for part, model in denoisers(runner.pipe).items():
            for path, module in trainable_modules(survey.parts(model)).items():
                if private.own_tensors(module):
                    hooks.intercept(module, functools.partial(note, part, path, module))
        runner.execute(lesson.call, runner.untimed_engine(), start=_first_and_last, observe=lesson.stop_at_end)
    total = 0
    for name in sorted(found, key=lambda name: found[name].size):
        total += found[name].size
        if total > MOST_VALUES:
            del found[name]
    return found
