"""Holdover and its peers: the settings to sweep, and how to turn each on."""

import contextlib
import functools
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from diffusers.hooks import HookRegistry, apply_taylorseer_cache
from diffusers.hooks._helpers import TransformerBlockMetadata, TransformerBlockRegistry

import holdover
from holdover.study.records import Spacing
from holdover.study.respacing import respaced
from holdover.study.search import halved
from subjects import Call, Subject

Setting = dict[str, Any]  # a method's arguments


def denoiser_of(pipe: diffusers.DiffusionPipeline) -> diffusers.ModelMixin:
    transformer = getattr(pipe, "transformer", None)
    return pipe.unet if transformer is None else transformer


class Method:
    """`enabled` turns a setting on, and yields the arguments that it adds to each call."""

    transformers_only = False
    is_fixed = False  # whether it treats every sample alike, so that a batch gives what single calls would
    screening = 3  # calibration calls that each setting is tried on
    lead = 0.0  # the dB by which a setting is expected to beat its screening

    def __init__(self, subject: Subject, folder: Path, minutes: float) -> None:
        self.pipe = subject.pipe
        self.calibration = subject.calibration
        self.training_prompts = subject.training_prompts
        self.folder = folder
        self.minutes = minutes  # of training, for each plan
        self.steps = self.calibration[0]["num_inference_steps"]
        self.denoiser = denoiser_of(self.pipe)
        self.chunked = type(self.pipe).__name__.startswith("Helios")
        self.prepare()

    def prepare(self) -> None: ...

    def study(self, fit: int, test: int, name: str) -> holdover.Study:
        """On the first calibration calls, and other seeds of them, since a study must have some to score on."""
        others = [{**call, "seed": 900 + index} for index, call in enumerate(self.calibration[:test])]
        calls = [*self.calibration[:fit], *others]
        return holdover.Study(self.pipe, calls, fit=range(fit), folder=self.folder / name, progress=False)

    def screened(self, **setting: Any) -> contextlib.AbstractContextManager[Call]:
        return self.enabled(**setting)

    def settings(self) -> list[Setting]:
        raise NotImplementedError

    def enabled(self, **setting: Any) -> contextlib.AbstractContextManager[Call]:
        raise NotImplementedError

    def counts(self, *shares: float) -> list[int]:
        """Numbers of steps, from shares of the uncached run's."""
        return sorted({max(2, round(share * self.steps)) for share in shares})


def grid(**axes: Iterable[object]) -> list[Setting]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


class Plan(Method):
    is_fixed = True
    shares: tuple[float, ...] = (0.04, 0.06, 0.08, 0.1, 0.12, 0.14, 0.16, 0.2)

    @functools.cached_property
    def plans(self) -> holdover.Study:
        return self.study(len(self.calibration), 4, "plans.study")

    def settings(self) -> list[Setting]:
        counts = self.counts(*self.shares)
        even = grid(steps=counts)
        if not self.chunked:
            return even
        uneven = [{"steps": count, "later": halved(count)} for count in counts]
        return even + uneven  # the two families that `tune` searches

    @functools.cached_property
    def exported(self) -> holdover.Config:
        """With the exact caches that `tune` leaves on."""
        return self.plans.tune(steps=self.counts(0.08)[0]).config

    @contextlib.contextmanager
    def attached(self, policy: holdover.StepPolicy | None) -> Iterator[Call]:
        with holdover.attach(self.pipe, self.exported.replace(steps=policy, tuned=None)):
            yield {}

    def enabled(self, **setting: Any) -> contextlib.AbstractContextManager[Call]:
        return self.attached(self.plans.fit(**setting))


class TrainedPlan(Plan):
    """Screened untrained, and on fewer settings, since each that is scored takes a training."""

    lead = 3.0
    screening = 8
    shares = (0.04, 0.06, 0.08, 0.12, 0.16)

    def settings(self) -> list[Setting]:
        return [setting for setting in super().settings() if "later" in setting or not self.chunked]

    def screened(self, **setting: Any) -> contextlib.AbstractContextManager[Call]:
        return super().enabled(**setting)

    def enabled(self, **setting: Any) -> contextlib.AbstractContextManager[Call]:
        trial = self.plans.train(**setting, time_limit=60 * self.minutes, prompts=self.training_prompts)
        return self.attached(trial.policy)


class DreamZero(Method):
    def settings(self) -> list[Setting]:
        return [{}]

    @contextlib.contextmanager
    def enabled(self, **setting: Any) -> Iterator[Call]:
        with holdover.attach(self.pipe, holdover.Config(steps=holdover.VelocitySkip(**setting))):
            yield {}


class TunedDreamZero(DreamZero):
    def settings(self) -> list[Setting]:
        study = self.study(self.screening, 1, "thresholds.study")
        trials = [study.tune(steps=count, policy=holdover.VelocitySkip) for count in self.counts(0.16, 0.26, 0.4)]
        policies = dict.fromkeys(trial.policy for trial in trials)
        return [policy.model_dump(mode="json") for policy in policies if policy is not None]


class FewerSteps(Method):
    is_fixed = True

    def settings(self) -> list[Setting]:
        return grid(steps=self.counts(0.1, 0.14, 0.18, 0.22, 0.28, 0.4))

    @contextlib.contextmanager
    def enabled(self, **setting: Any) -> Iterator[Call]:
        yield {"num_inference_steps": setting["steps"]}


class Multistep(Method):
    """UniPC and DPM-Solver++, at the order and shift that a study's baseline finds for each number of steps."""

    is_fixed = True
    screening = 8  # it is the peer to beat

    @functools.cached_property
    def baselines(self) -> holdover.Study:
        return self.study(len(self.calibration), 1, "plans.study")

    def settings(self) -> list[Setting]:
        """The best spacings for few, some and many steps, each at every count."""
        trials = [self.baselines.fewer_steps(count, timed=False) for count in self.counts(0.08, 0.16, 0.32)]
        spacings = dict.fromkeys(trial.candidate.spacing for trial in trials if trial.candidate)
        counts = self.counts(0.06, 0.08, 0.1, 0.12, 0.16, 0.2, 0.28, 0.4)
        return [{"steps": count, **each.model_dump()} for count in counts for each in spacings if each is not None]

    @contextlib.contextmanager
    def enabled(self, **setting: Any) -> Iterator[Call]:
        own = self.pipe.scheduler
        record = self.baselines.references[0].record
        self.pipe.scheduler = respaced(own, record, setting["steps"], Spacing(**setting))
        try:
            yield {"num_inference_steps": setting["steps"]}
        finally:
            self.pipe.scheduler = own


class DiffusersCache(Method):
    transformers_only = True
    config: Callable[..., object]

    def prepare(self) -> None:
        if self.chunked:
            block_class = type(self.denoiser.blocks[0])
            TransformerBlockRegistry.register(block_class, TransformerBlockMetadata(0, None))

    def _between_chunks(self, pipe: diffusers.DiffusionPipeline, step: int, *_: object) -> dict[str, torch.Tensor]:
        if step == self.steps - 1:
            registry = HookRegistry.check_if_exists_or_initialize(self.denoiser)
            registry.reset_stateful_hooks()
        return {}

    @contextlib.contextmanager
    def enabled(self, **setting: Any) -> Iterator[Call]:
        changes = {"callback_on_step_end": self._between_chunks} if self.chunked else {}
        self.denoiser.enable_cache(self.config(**setting))
        try:
            yield changes
        finally:
            self.denoiser.disable_cache()


class FirstBlock(DiffusersCache):
    config = diffusers.FirstBlockCacheConfig

    def settings(self) -> list[Setting]:
        return grid(threshold=[0.03, 0.05, 0.08, 0.12, 0.18, 0.27, 0.4, 0.6])


class TaylorSeer(DiffusersCache):
    is_fixed = True
    transformers_only = False

    def settings(self) -> list[Setting]:
        second_order = grid(cache_interval=[3, 4, 5, 6, 8, 10], disable_cache_before_step=[1, 3, 6], max_order=[2])
        first_order = grid(cache_interval=[4, 6, 8, 10], disable_cache_before_step=[1], max_order=[1])
        sparse = grid(cache_interval=[13, 17], disable_cache_before_step=[1], max_order=[1, 2])
        return second_order + first_order + sparse

    def config(self, **setting: Any) -> diffusers.TaylorSeerCacheConfig:
        return diffusers.TaylorSeerCacheConfig(**setting, taylor_factors_dtype=torch.float32, use_lite_mode=True)

    @contextlib.contextmanager
    def enabled(self, **setting: Any) -> Iterator[Call]:
        if hasattr(self.denoiser, "enable_cache"):
            with super().enabled(**setting) as changes:
                yield changes
            return
        # Lite mode, spelled out for a UNet: skip every block, and predict the last layer.
        config = self.config(**setting)
        config.use_lite_mode = False
        config.cache_identifiers = ["conv_out"]
        # With text, an attention returns a tuple of one, which the hook would unwrap.
        attentions = "transformer_blocks" if hasattr(self.pipe, "text_encoder") else "attentions"
        config.skip_predict_identifiers = [rf".*\.(resnets|{attentions}|downsamplers|upsamplers)\.\d+"]
        apply_taylorseer_cache(self.denoiser, config)
        registry = HookRegistry.check_if_exists_or_initialize(self.denoiser)
        registry._child_registries_cache = None
        self.denoiser._reset_stateful_cache = registry.reset_stateful_hooks  # the pipeline calls it after each run
        try:
            yield {}
        finally:
            registry.remove_hook("taylorseer_cache", recurse=True)
            del self.denoiser._reset_stateful_cache


class MagCache(DiffusersCache):
    ratios: list[float] | None = None

    def settings(self) -> list[Setting]:
        return grid(threshold=[0.03, 0.1, 0.3, 1.0], max_skip_steps=[4, 10], retention_ratio=[0.04, 0.14])

    def _calibrate(self) -> list[float]:
        """The mean magnitude ratio of each step. diffusers gives them only by printing a list for each run."""
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed), self.enabled(calibrate=True) as changes:
            for call in self.calibration[:2]:
                holdover.run(self.pipe, call, **changes)
        lines = printed.getvalue().splitlines()
        measured = [json.loads(line) for line in lines if line.startswith("[1.0")]
        return np.mean(measured, axis=0).tolist()

    def config(self, **setting: Any) -> diffusers.MagCacheConfig:
        calibrating = setting.get("calibrate", False)
        if self.ratios is None and not calibrating:
            self.ratios = self._calibrate()
        return diffusers.MagCacheConfig(num_inference_steps=self.steps, mag_ratios=self.ratios, **setting)


class SeaCache(DiffusersCache):
    """It skips nothing on Helios as shipped, so there it is handed the step, sigma and latents that it needs."""

    def prepare(self) -> None:
        super().prepare()
        pipe = self.pipe
        plain = self.denoiser.cache_context

        def with_position(name: str, **known: object) -> contextlib.AbstractContextManager[None]:
            step = pipe.scheduler.step_index or 0
            sigma = float(pipe.scheduler.sigmas[step])
            return plain(name, **known, step_index=step, sigma=sigma, num_inference_steps=self.steps)

        if self.chunked:
            self.denoiser.cache_context = with_position

    def settings(self) -> list[Setting]:
        return grid(threshold=[0.1, 0.16, 0.25, 0.4, 0.6, 0.9, 1.4], residual_order=[0, 1])

    def config(self, **setting: Any) -> diffusers.SeaCacheConfig:
        def latents(module: torch.nn.Module, args: object, kwargs: dict[str, torch.Tensor]) -> list[torch.Tensor]:
            return list(kwargs["hidden_states"])

        callback = latents if self.chunked else None
        return diffusers.SeaCacheConfig(**setting, max_consecutive_cached=0, raw_vision_callback=callback)


class CacheDit(Method):
    transformers_only = True
    orders: tuple[int, ...] = (0,)

    def settings(self) -> list[Setting]:
        return grid(threshold=[0.05, 0.08, 0.12, 0.2, 0.3, 0.5], warmup=[2, 5], order=self.orders)

    @contextlib.contextmanager
    def enabled(self, **setting: Any) -> Iterator[Call]:
        import cache_dit

        refresh = {}
        if self.chunked:
            refresh = {"force_refresh_step_hint": 2 * self.steps, "force_refresh_step_policy": "repeat"}
        config = cache_dit.DBCacheConfig(
            Fn_compute_blocks=1,
            residual_diff_threshold=setting["threshold"],
            max_warmup_steps=setting["warmup"],
            **refresh,
        )
        taylor = None
        if setting["order"] > 0:
            taylor = cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=setting["order"])
        cache_dit.enable_cache(self.pipe, cache_config=config, calibrator_config=taylor)
        try:
            yield {}
        finally:
            cache_dit.disable_cache(self.pipe)


class CacheDitTaylor(CacheDit):
    orders = (1, 2)


METHODS: dict[str, type[Method]] = {
    "Fewer steps": FewerSteps,
    "Fewer steps, multistep": Multistep,
    "TaylorSeer": TaylorSeer,
    "SeaCache": SeaCache,
    "MagCache": MagCache,
    "FirstBlockCache": FirstBlock,
    "cache-dit": CacheDit,
    "cache-dit + TaylorSeer": CacheDitTaylor,
    "DreamZero defaults": DreamZero,
    "DreamZero tuned": TunedDreamZero,
    "Holdover": Plan,
    "Holdover, trained": TrainedPlan,
}
