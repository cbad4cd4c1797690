"""Loading a checkpoint by hub name or folder, with a dtype and call arguments that suit its pipeline."""

import inspect
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from diffusers import DDIMPipeline, DiffusionPipeline

from holdover.config import Config
from holdover.files import PathLike, read_text
from holdover.models.demo import SETTINGS as DEMO_SETTINGS
from holdover.models.demo import demo
from holdover.pipeline.parts import HUB_NAME

_VIDEO = {"height": 384, "width": 640, "num_frames": 66}
# By pipeline class. What is left out takes the pipeline's own default.
ARGUMENTS: dict[str, dict[str, Any]] = {
    "DDIMPipeline": {"num_inference_steps": 50},
    "HeliosPipeline": {**_VIDEO, "num_inference_steps": 50, "guidance_scale": 5.0},
    "HeliosPyramidPipeline": _VIDEO,
    "WanPipeline": {"height": 480, "width": 832, "num_frames": 33, "num_inference_steps": 50, "guidance_scale": 5.0},
    "SanaPipeline": {"num_inference_steps": 20, "guidance_scale": 4.5},
    "FluxPipeline": {"height": 1024, "width": 1024, "num_inference_steps": 28, "guidance_scale": 3.5},
    "QwenImagePipeline": {"height": 1024, "width": 1024, "num_inference_steps": 50, "negative_prompt": " "},
}
_OTHER_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".yaml", ".yml", ".rtf", ".ipynb", ".html")
_OTHER_BEGINNINGS = ("{\\rtf", '{"', '["', "[{", "{\n", "[\n", "<?xml", "<!", "%PDF")


def read_prompts(path: PathLike) -> list[str]:
    """One prompt a line. Blank lines, a byte-order mark and any kind of line ending are fine."""
    expected = "plain text with one prompt a line"
    text = read_text(path, expected)
    other_suffix = Path(path).suffix.lower() in _OTHER_SUFFIXES
    other_content = "\0" in text or text.lstrip().startswith(_OTHER_BEGINNINGS)
    if other_suffix or other_content:
        raise ValueError(f"{path} is not a prompt file. Expected {expected}.")
    prompts = [" ".join(line.split()) for line in text.split("\n") if line.strip()]  # also no-break spaces
    if not prompts:
        raise ValueError(f"{path} holds no prompts. Expected {expected}.")
    return prompts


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
    device: str | None = None,
    dtype: torch.dtype | None = None,
    offload: bool = False,
    **arguments: Any,
) -> tuple[DiffusionPipeline, list[dict[str, Any]]]:
    """A pipeline and calls for it. `model` is "demo", a hub name or a folder; `arguments` go into every call.

    A checkpoint runs on the GPU if there is one, in bfloat16 unless it is a small unconditional model. `offload`
    keeps only the running component on the GPU.
    """
    if isinstance(prompts, str):
        prompts = [prompts]
    target = _choose_device(device)
    if model == "demo":
        pipe, calls = demo()
        stays_on_cpu = device is None and not offload
        _place(pipe.to(dtype=dtype), torch.device("cpu") if stays_on_cpu else target, offload)
        settings = DEMO_SETTINGS
    else:
        pipe = _from_checkpoint(model, target, dtype)
        pipe = _place(pipe, target, offload)
        if prompts is not None and not _takes_prompts(pipe):
            raise ValueError(f"{type(pipe).__name__} takes no prompts. Leave them out, and it is tuned on seeds.")
        calls = _stock_calls(pipe)
        settings = ARGUMENTS.get(type(pipe).__name__, {})
    if prompts is not None:
        calls = [{"prompt": prompt} for prompt in prompts]
    return pipe, [{**settings, **call, **arguments} for call in calls]


def _choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind = name.partition(":")[0]
    if kind != "cpu":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None or accelerator.type != kind:
            raise ValueError(f"The device {name!r} is not available to this build of torch.")
    return torch.device(name)


def _takes_prompts(pipe: DiffusionPipeline) -> bool:
    return "prompt" in inspect.signature(pipe.__call__).parameters


def _stock_calls(pipe: DiffusionPipeline) -> list[dict[str, Any]]:
    if not _takes_prompts(pipe):
        return [{"seed": seed} for seed in range(12)]
    prompts = read_prompts(str(files("holdover.data") / "prompts.txt"))
    return [{"prompt": prompt, "seed": seed} for seed, prompt in enumerate(prompts)]


def _checkpoint_name(model: PathLike) -> str:
    folder = Path(model).expanduser()
    if folder.is_dir():
        return str(folder)
    if folder.exists() or not HUB_NAME.fullmatch(str(model)):
        raise FileNotFoundError(
            f'{model} is not "demo", a diffusers folder or a hub name such as google/ddpm-cifar10-32.'
        )
    return str(model)


def _from_checkpoint(model: PathLike, device: torch.device, dtype: torch.dtype | None) -> DiffusionPipeline:
    name = _checkpoint_name(model)
    index = DiffusionPipeline.load_config(name)
    unconditional = index["_class_name"] in ("DDPMPipeline", "DDIMPipeline")
    if dtype is None:
        dtype = torch.bfloat16 if device.type == "cuda" and not unconditional else torch.float32
    has_wan_vae = index.get("vae", [None, None])[1] == "AutoencoderKLWan"  # it loses quality below float32
    dtypes = {"default": dtype, "vae": torch.float32} if has_wan_vae else dtype
    # DDPM's own sampler takes 1,000 noisy steps, so its checkpoints run through DDIM.
    pipeline_class = DDIMPipeline if unconditional else DiffusionPipeline
    pipe = pipeline_class.from_pretrained(name, dtype=dtypes, use_safetensors=True)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _place(pipe: DiffusionPipeline, device: torch.device, offload: bool) -> DiffusionPipeline:
    if device.type == "cuda" and device.index is None:  # offloading would take it for the first GPU
        device = torch.device("cuda", torch.cuda.current_device())
    if offload:
        pipe.enable_model_cpu_offload(device=device)
        return pipe
    return pipe.to(device)
