"""Tune caches for diffusers pipelines in a notebook, and export a config that reproduces the result."""

# A server that only attaches a config should not import matplotlib, ipywidgets or the demo's models.
__lazy_modules__ = [
    "holdover.jobs", "holdover.models.architectures", "holdover.models.demo", "holdover.models.load", "holdover.plots",
    "holdover.study.calls", "holdover.study.metrics", "holdover.study.study", "holdover.study.trial",
    "holdover.study.workload", "holdover.ui.budgets", "holdover.ui.tuner",
]  # fmt: skip

import holdover.models.architectures as architectures
import holdover.plots as plots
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
from holdover.jobs import open_study
from holdover.models.demo import demo
from holdover.models.load import load, preset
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
from holdover.study.calls import run
from holdover.study.metrics import Metric
from holdover.study.study import Study
from holdover.study.trial import Trial
from holdover.study.workload import record
from holdover.ui.budgets import Budgets
from holdover.ui.tuner import Tuner

__all__ = [
    "Attachment", "BlockChain", "BlockPolicy", "BlockRun", "Budgets", "CallRecord", "Config", "CrossAttention",
    "DeepCache", "Encoders", "FirstBlockCache", "FittedPlan", "FixedMask", "LayerLoad", "LoadError", "Media",
    "Metric", "Mismatch", "Prefix", "Projections", "Report", "StepPolicy", "Study", "TaylorSeer", "TeaCache",
    "Trajectory", "Trial", "Tuner", "UnsupportedPipeline", "VelocitySkip", "architectures", "attach", "demo", "load",
    "open_study", "plots", "preset", "record", "relative_change", "run",
]  # fmt: skip
