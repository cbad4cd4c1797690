"""Holdover and its peers: the settings to sweep, and how to turn each on."""

import contextlib
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import diffusers
import numpy as np
import torch
from diffusers.hooks import HookRegistry, apply_taylorseer_cache
from diffusers.hooks._helpers import TransformerBlockMetadata, TransformerBlockRegistry

import holdover
from holdover.study.search import halved

Call = dict[str, Any]  # a pipeline's arguments
Setting = dict[str, Any]  # a method's arguments


def denoiser_of(pipe: diffusers.DiffusionPipeline) -> diffusers.ModelMixin:
    transformer = getattr(pipe, "transformer", None)
    return pipe.unet if transformer is None else transformer


class Method:
    """`enabled` turns a setting on, and yields the arguments that it adds to each call."""

    transformers_only = False
    screening = 3  # calibration calls that each setting is tried on

    def __init__(self, pipe: diffusers.DiffusionPipeline, calibration: list[Call]) -> None:
        self.pipe = pipe
        self.calibration = calibration
        self.steps = calibration[0]["num_inference_steps"]
        self.denoiser = denoiser_of(pipe)
        self.chunked = type(pipe).__name__.startswith("Helios")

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
    def __init__(self, pipe: diffusers.DiffusionPipeline, calibration: list[Call]) -> None:
        super().__init__(pipe, calibration)
        # The last call is there only because a study must have one to score on.
        calls = [*calibration, {**calibration[0], "seed": 999}]
        self.study = holdover.Study(pipe, calls, fit=len(calibration), progress=False)

    def settings(self) -> list[Setting]:
        counts = self.counts(0.06, 0.08, 0.1, 0.12, 0.14, 0.16, 0.18, 0.2)
        even = grid(steps=counts)
        if not self.study.chunked:
            return even
        uneven = [{"steps": count, "later": halved(count)} for count in counts]
        return even + uneven  # the two families that `tune` searches

    @contextlib.contextmanager
    def enabled(self, **setting: Any) -> Iterator[Call]:
        plan = self.study.fit(**setting)
        with holdover.attach(self.pipe, holdover.Config(steps=plan)):
            yield {}


class DreamZero(Method):
    def settings(self) -> list[Setting]:
        return [{}]

    @contextlib.contextmanager
    def enabled(self, **setting: Any) -> Iterator[Call]:
        with holdover.attach(self.pipe, holdover.Config(steps=holdover.VelocitySkip())):
            yield {}


class FewerSteps(Method):
    def settings(self) -> list[Setting]:
        return grid(steps=self.counts(0.1, 0.14, 0.18, 0.22, 0.28, 0.4))

    @contextlib.contextmanager
    def enabled(self, **setting: Any) -> Iterator[Call]:
        yield {"num_inference_steps": setting["steps"]}


class _Solver(diffusers.DPMSolverMultistepScheduler):
    """DPM-Solver++ that ignores the arguments which a DDIM pipeline passes to its scheduler."""

    def step(
        self,
        model_output: torch.Tensor,
        timestep: int | torch.Tensor,
        sample: torch.Tensor,
        return_dict: bool = True,
        **ddim: object,
    ) -> object:
        return super().step(model_output, timestep, sample, return_dict=return_dict)


class Multistep(Method):
    """DPM-Solver++. Helios has UniPC already, so there its order and the spacing of its steps are swept."""

    screening = 8  # it is cheap, and the peer to beat

    def settings(self) -> list[Setting]:
        steps = self.counts(0.06, 0.08, 0.1, 0.12, 0.16, 0.2, 0.28)
        if not self.chunked:
            return grid(steps=steps[2:], order=[2, 3], spacing=["leading", "linspace"])
        second_order = grid(steps=steps, order=[2], shift=[2, 4, 6, 9])
        third_order = grid(steps=steps[2:6], order=[3], shift=[4, 6])
        return second_order + third_order

    def _dpm_solver(self, order: int, spacing: str) -> _Solver:
        own = self.pipe.scheduler
        options = {
            "solver_order": order,
            "timestep_spacing": spacing,
            "thresholding": bool(own.config.get("clip_sample")),
            "variance_type": None,
        }
        if "Flow" in type(own).__name__:
            options["use_flow_sigmas"] = True
            options["prediction_type"] = "flow_prediction"
        return _Solver.from_config(own.config, **options)

    @contextlib.contextmanager
    def enabled(self, **setting: Any) -> Iterator[Call]:
        own = self.pipe.scheduler
        changes = {"num_inference_steps": setting["steps"]}
        if self.chunked:
            shift = setting["shift"]
            even = np.linspace(0.999, 0, setting["steps"] + 1)[:-1]
            changes["sigmas"] = shift * even / (1 + (shift - 1) * even)
            self.pipe.scheduler = type(own).from_config(own.config, solver_order=setting["order"])
        else:
            self.pipe.scheduler = self._dpm_solver(setting["order"], setting["spacing"])
        try:
            yield changes
        finally:
            self.pipe.scheduler = own


class DiffusersCache(Method):
    transformers_only = True
    config: Callable[..., object]

    def __init__(self, pipe: diffusers.DiffusionPipeline, calibration: list[Call]) -> None:
        super().__init__(pipe, calibration)
        if self.chunked:
            block_class = type(self.denoiser.blocks.count)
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
    transformers_only = False

    def settings(self) -> list[Setting]:
        second_order = grid(cache_interval=[3, 4, 5, 6, 8, 10], disable_cache_before_step=[1, 3, 6], max_order=[2])
        first_order = grid(cache_interval=[4, 6, 8, 10], disable_cache_before_step=[1], max_order=[1])
        return second_order + first_order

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
        config.skip_predict_identifiers = [r".*\.(resnets|attentions|downsamplers|upsamplers)\.\d+"]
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

    def __init__(self, pipe: diffusers.DiffusionPipeline, calibration: list[Call]) -> None:
        super().__init__(pipe, calibration)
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
    "Holdover": Plan,
}
