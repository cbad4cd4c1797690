"""Loading a checkpoint by hub name or folder, with the dtypes and call arguments that its makers give."""

import inspect
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch

from holdover import notebook
from holdover.config import Config
from holdover.files import PathLike
from holdover.models import hardware
from holdover.models.demo import demo
from holdover.models.demo_sana import demo_sana
from holdover.models.hardware import Dtype
from holdover.models.loader import Loader, check_known, place
from holdover.models.prompts import read_prompts
from holdover.models.recipes import Arguments
from holdover.pipeline.parts import call_signature
from holdover.pipeline.private import Pipeline

_DEMOS = {"demo": demo, "demo-sana": demo_sana}


def preset(model: str) -> Config:
    """A measured config for "demo" or "google/ddpm-cifar10-32", for the calls that `load` gives."""
    folder = Path(str(files("holdover.data") / "presets"))
    known = {path.stem: path for path in folder.glob("*.json")}
    name = model.rpartition("/")[2]
    if name not in known:
        names = " and ".join(sorted(known))
        raise ValueError(f"There is no preset for {model!r}, only for {names}. Tune one with a Study.")
    return Config.load(known[name])


def load(
    model: PathLike = "demo",
    prompts: Sequence[str] | None = None,
    *,
    device: str | torch.device | None = None,
    dtype: Dtype | Mapping[str, Dtype] | None = None,
    offload: bool = False,
    quiet: bool = False,
    **arguments: Any,
) -> tuple[Pipeline, list[dict[str, Any]]]:
    """A pipeline and calls for it. `model` is "demo", "demo-sana", a hub name or a folder.

    A checkpoint runs on the GPU if there is one, as its makers run it, and unless `quiet` this prints how. `offload`
    keeps only the running component on the GPU. Of the `arguments`, diffusers' loader gets its own options and any
    components, and the rest go into every call.
    """
    if "torch_dtype" in arguments:
        if dtype is not None:
            raise TypeError("dtype and torch_dtype are the same option. Pass one.")
        dtype = arguments.pop("torch_dtype")
    if not arguments.pop("use_safetensors", True):
        raise ValueError("Only safetensors files are loaded, since a pickle can run code.")
    prompts = [prompts] if isinstance(prompts, str) else prompts
    if model in _DEMOS:
        return _load_demo(str(model), prompts, device, dtype, offload, arguments)
    if arguments.get("device_map") is not None and (offload or device is not None):
        raise ValueError("device_map places the model itself, so it goes with neither device nor offload.")
    loader = Loader(model, hardware.choose_device(device), dtype, arguments)
    if not loader.checkpoint.is_modular:  # before any download. Its inputs show only once it is built
        loader.check(inspect.signature(loader.kind.__call__).parameters, prompts)
    notebook.hide_dead_widgets()
    pipe = loader.load(prompts, offload)
    settings = loader.settings(pipe)
    if not quiet:
        print(loader.describe(pipe, settings))
    calls = _stock_calls(pipe) if prompts is None else [{"prompt": prompt} for prompt in prompts]
    return pipe, [{**settings, **call, **loader.call_arguments} for call in calls]


def _load_demo(
    name: str, prompts: Sequence[str] | None, device: Any, dtype: Any, offload: bool, arguments: Arguments
) -> tuple[Pipeline, list[dict[str, Any]]]:
    target = hardware.choose_device("cpu" if device is None and not offload else device)
    dtype = None if dtype is None else hardware.read_dtype(dtype)
    pipe, calls = _DEMOS[name]()
    check_known(arguments, call_signature(pipe).parameters, "the demo")
    place(pipe.to(dtype=dtype), target, offload)
    settings = {key: value for key, value in calls[0].items() if key not in ("prompt", "seed")}
    calls = calls if prompts is None else [{"prompt": prompt} for prompt in prompts]
    return pipe, [{**settings, **call, **arguments} for call in calls]


def _stock_calls(pipe: Pipeline) -> list[dict[str, Any]]:
    if "prompt" not in call_signature(pipe).parameters:
        return [{"seed": seed} for seed in range(12)]
    prompts = read_prompts(str(files("holdover.data") / "prompts.txt"))
    return [{"prompt": prompt, "seed": seed} for seed, prompt in enumerate(prompts)]
