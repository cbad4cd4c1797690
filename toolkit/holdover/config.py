"""The settings of every cache, as validated and versioned JSON."""

import json
import re
import shlex
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SerializeAsAny, ValidationError

from holdover.exact.cross_attention import CrossAttention
from holdover.exact.encoders import Encoders
from holdover.exact.projections import Projections
from holdover.files import PathLike, read_text, write_text
from holdover.prefix.cache import Prefix
from holdover.steps.policy import Settings, StepPolicy, VelocitySkip

VERSION = 1
Condition = bool | int | float | str | None
_NUMBERS = re.compile(r"\[\n[-+.,\deE\s]+\]|\{\n(?:\s+\"\w+\": [-+.\deE]+,?\n)+\s*\}")


class Tuned(Settings):
    """What a config was tuned on, and what was measured on calls that the fit did not see."""

    pipeline: str
    model: str
    """The checkpoint's name without the folders above it, if it has one."""
    hardware: str
    conditions: dict[str, tuple[Condition, ...]] = {}
    """The values that each call argument took. Prompts are not recorded."""
    measured: dict[str, float] = {}

    def outside(self, pipeline: str, model: str, conditions: dict[str, Condition]) -> list[str]:
        """The ways in which a call differs from those of the study."""
        found = [f"pipeline {pipeline}, tuned on {self.pipeline}"] if pipeline != self.pipeline else []
        if model and self.model and model.rpartition("/")[2] != self.model.rpartition("/")[2]:
            found.append(f"model {model}, tuned on {self.model}")
        for name, value in conditions.items():
            seen = self.conditions.get(name, (value,))
            numbers = [x for x in seen if isinstance(x, int | float)]
            if value not in seen and not (
                numbers and isinstance(value, int | float) and min(numbers) <= value <= max(numbers)
            ):
                found.append(f"{name} {value!r}, tuned on {', '.join(map(repr, seen))}")
        return found


def _policy(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    kind = value.get("kind")
    if not isinstance(kind, str) or kind not in StepPolicy.kinds:
        known = ", ".join(StepPolicy.kinds)
        raise ValueError(f"kind {kind!r} is not one of {known}. Define or import your own policy before loading")
    return StepPolicy.kinds[kind].model_validate({name: v for name, v in value.items() if name != "kind"})


def _switch(value: Any) -> Any:
    return {} if value is True else None if value is False else value


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if len(set(names)) < len(names):
        raise ValueError(f"the key {next(name for name in names if names.count(name) > 1)!r} appears twice")
    return dict(pairs)


class Config(Settings):
    """`Config()` turns on the bit-identical caches only. A cache takes its settings, True, or False."""

    version: Literal[1] = 1
    steps: Annotated[SerializeAsAny[StepPolicy] | None, BeforeValidator(_policy)] = None
    on_mismatch: Literal["compute", "error"] = "compute"
    """When a plan or mask meets another schedule: compute in full and warn once, or raise."""
    cross_attention: Annotated[CrossAttention | None, BeforeValidator(_switch)] = CrossAttention()
    projections: Annotated[Projections | None, BeforeValidator(_switch)] = Projections()
    encoders: Annotated[Encoders | None, BeforeValidator(_switch)] = Encoders()
    prefix: Annotated[Prefix | None, BeforeValidator(_switch)] = None
    tuned: Tuned | None = Field(None, repr=False)

    def replace(self, **changes: Any) -> "Config":
        """A validated copy with some fields changed. Measurements of other steps are dropped."""
        stale = {"tuned": None} if changes.get("steps", self.steps) != self.steps else {}
        return Config(**{**dict(self), **stale, **changes})

    def to_json(self) -> str:
        data = self.model_dump(mode="json")
        data["steps"] = data.pop("steps")  # a plan is long, so what a person reads comes first
        return _NUMBERS.sub(lambda found: json.dumps(json.loads(found[0])), json.dumps(data, indent=2)) + "\n"

    @classmethod
    def from_json(cls, text: str, source: object = "The text") -> "Config":
        try:
            data = json.loads(text, object_pairs_hook=_unique)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{source} is cut off or is not valid JSON: {error}.") from None
        if not isinstance(data, dict) or "version" not in data:
            raise ValueError(f'{source} is not a Holdover config: it has no "version".')
        if isinstance(data["version"], int) and data["version"] > VERSION:
            raise ValueError(
                f"{source} has version {data['version']}, and this release reads {VERSION}. Upgrade Holdover."
            )
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise ValueError(f"{source} is not a valid config. {explain(error)}") from None

    def save(self, path: PathLike) -> None:
        write_text(path, self.to_json())

    @classmethod
    def load(cls, path: PathLike) -> "Config":
        return cls.from_json(read_text(path, "a Holdover config"), path)

    def to_vllm_omni(self) -> "VllmOmni":
        """The `cache_backend` and `cache_config` that give these steps in vLLM-Omni."""
        steps = self.steps
        if steps is None or type(steps) is not VelocitySkip:
            what = "a config without a step policy" if steps is None else type(steps).__name__
            raise ValueError(f"vLLM-Omni cannot express {what}. Its step cache takes VelocitySkip's thresholds only.")
        for option in ("extrapolate", "compute_last"):
            if getattr(steps, option):
                raise ValueError(f"vLLM-Omni cannot express VelocitySkip's {option}. Turn it off and measure again.")
        settings = {
            "step_cache_dit_enabled": True,
            "velocity_sim_thresholds": list(steps.thresholds),
            "velocity_skip_countdowns": list(steps.countdowns),
            "step_cache_dit_min_history": 2,
            "step_cache_dit_max_history": 2,
        }
        return VllmOmni(cache_backend="step_cache", cache_config=settings)


class VllmOmni(dict[str, Any]):
    """The server's keyword arguments. What is only for people is kept in attributes, outside the keys."""

    note = (
        "vLLM-Omni applies this backend to DreamZero only, and averages the cosine over a batch. "
        "The exact caches are not exported."
    )

    @property
    def command_line(self) -> str:
        return shlex.join(
            ["--cache-backend", self["cache_backend"], "--cache-config", json.dumps(self["cache_config"])]
        )

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(f"{json.dumps(self)}\n\n{self.command_line}\n\n{self.note}")


def explain(error: ValidationError) -> str:
    """One line for each bad field."""
    problems = error.errors()
    # A rejected item also leaves its list too short, which is no second mistake.
    problems = [problem for problem in problems if problem["type"] != "too_short"] or problems
    words = {"extra_forbidden": "unknown key"}
    return " ".join(
        f"{'.'.join(map(str, p['loc']))}: {words.get(p['type'], p['msg'].removeprefix('Value error, '))}.".lstrip(": ")
        for p in problems[:5]
    )
