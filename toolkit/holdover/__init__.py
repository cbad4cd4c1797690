"""Tune caches for diffusers pipelines in a notebook, and export a config that reproduces the result."""

import importlib
from typing import TYPE_CHECKING, Any

from holdover.caches.blocks import BlockChain, Media
from holdover.caches.encoders import Encoders
from holdover.caches.hooks import UnsupportedPipeline
from holdover.caches.loading import LayerLoad, LoadError
from holdover.caches.modules import CrossAttention
from holdover.caches.plan import FittedPlan
from holdover.caches.policies import FixedMask, Mismatch, StepPolicy, Trajectory, VelocitySkip
from holdover.caches.prefix import Prefix
from holdover.caches.projections import Projections
from holdover.config import Config
from holdover.report import Report
from holdover.runtime import Attachment, attach

if TYPE_CHECKING:
    from holdover.checkpoints import load, preset
    from holdover.jobs import open_study
    from holdover.miniature import demo
    from holdover.study.budgets import record
    from holdover.study.calls import run
    from holdover.study.metrics import Metric
    from holdover.study.study import Study
    from holdover.study.trial import Trial
    from holdover.ui import plots
    from holdover.ui.tuner import Tuner

# A server that only attaches a config should not import matplotlib, ipywidgets or the demo's models.
_LAZY = {
    "Metric": "study.metrics",
    "Study": "study.study",
    "Trial": "study.trial",
    "Tuner": "ui.tuner",
    "demo": "miniature",
    "load": "checkpoints",
    "open_study": "jobs",
    "plots": "ui.plots",
    "preset": "checkpoints",
    "record": "study.budgets",
    "run": "study.calls",
}
__all__ = [
    "Attachment", "BlockChain", "Config", "CrossAttention", "Encoders", "FittedPlan", "FixedMask", "LayerLoad",
    "LoadError", "Media", "Metric", "Mismatch", "Prefix", "Projections", "Report", "StepPolicy", "Study", "Trajectory",
    "Trial", "Tuner", "UnsupportedPipeline", "VelocitySkip", "attach", "demo", "load", "open_study",
    "plots", "preset", "record", "run",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'holdover' has no attribute {name!r}")
    module = importlib.import_module(f"holdover.{_LAZY[name]}")
    return getattr(module, name, module)


def __dir__() -> list[str]:
    return __all__
