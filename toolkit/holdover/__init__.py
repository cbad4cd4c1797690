"""Tune caches for diffusers pipelines in a notebook, and export a config that reproduces the result."""

import importlib
from typing import TYPE_CHECKING, Any

from holdover.blocks.deepcache import DeepCache
from holdover.blocks.first_block import FirstBlockCache
from holdover.blocks.policy import BlockPolicy
from holdover.blocks.run import BlockRun, relative_change
from holdover.blocks.taylorseer import TaylorSeer
from holdover.blocks.teacache import TeaCache
from holdover.config import Config
from holdover.exact.cross_attention import CrossAttention
from holdover.exact.encoders import Encoders
from holdover.exact.projections import Projections
from holdover.notes import Mismatch
from holdover.pipeline.parts import UnsupportedPipeline
from holdover.prefix.cache import Prefix
from holdover.prefix.chain import BlockChain, Media
from holdover.prefix.loading import LayerLoad, LoadError
from holdover.report import CallRecord, Report
from holdover.runtime import Attachment, attach
from holdover.steps.mask import FixedMask
from holdover.steps.plan import FittedPlan
from holdover.steps.policy import StepPolicy, Trajectory
from holdover.steps.velocity import VelocitySkip

if TYPE_CHECKING:
    from holdover import plots
    from holdover.jobs import open_study
    from holdover.models import architectures
    from holdover.models.demo import demo
    from holdover.models.load import load, preset
    from holdover.study.calls import run
    from holdover.study.metrics import Metric
    from holdover.study.study import Study
    from holdover.study.trial import Trial
    from holdover.study.workload import record
    from holdover.ui.budgets import Budgets
    from holdover.ui.tuner import Tuner

# A server that only attaches a config should not import matplotlib, ipywidgets or the demo's models.
_LAZY = {
    "Budgets": "ui.budgets",
    "Metric": "study.metrics",
    "Study": "study.study",
    "Trial": "study.trial",
    "Tuner": "ui.tuner",
    "architectures": "models.architectures",
    "demo": "models.demo",
    "load": "models.load",
    "open_study": "jobs",
    "plots": "plots",
    "preset": "models.load",
    "record": "study.workload",
    "run": "study.calls",
}
__all__ = [
    "Attachment", "BlockChain", "BlockPolicy", "BlockRun", "Budgets", "CallRecord", "Config", "CrossAttention",
    "DeepCache", "Encoders", "FirstBlockCache", "FittedPlan", "FixedMask", "LayerLoad", "LoadError", "Media",
    "Metric", "Mismatch", "Prefix", "Projections", "Report", "StepPolicy", "Study", "TaylorSeer", "TeaCache",
    "Trajectory", "Trial", "Tuner", "UnsupportedPipeline", "VelocitySkip", "architectures", "attach", "demo", "load",
    "open_study", "plots", "preset", "record", "relative_change", "run",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'holdover' has no attribute {name!r}")
    module = importlib.import_module(f"holdover.{_LAZY[name]}")
    return getattr(module, name, module)


def __dir__() -> list[str]:
    return __all__
