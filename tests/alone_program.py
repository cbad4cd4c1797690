"""Runs exported plans for test_standalone.py, where Holdover and its other dependencies cannot be imported."""

import importlib
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers.modular_pipelines import PipelineState

import zoo

COMPILED = ("ddim", "sd_controlnet", "flux", "qwen_image", "wan22", "helios_pyramid", "modular_flux")  # it is slow


def render(pipe, call, **changes):
    arguments = {**call, **changes}
    output = pipe(generator=torch.Generator().manual_seed(arguments.pop("seed")), **arguments)
    return output.values.get("images", output.get("videos")) if isinstance(output, PipelineState) else output[0]


def other_steps(name):
    if name == "helios_pyramid":
        return {"pyramid_num_inference_steps_list": [11, 11]}
    return {} if name == "cogvideox" else {"num_inference_steps": 22}  # that one's sampler adds noise


def run(name):
    exported = importlib.import_module(f"plan_{name}")
    pipe, call = zoo.build(name)
    outputs = {"before": render(pipe, call)}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Holdover")
        exported.apply(pipe)
        outputs["eager"] = render(pipe, call)
        outputs["other"] = render(pipe, call, **other_steps(name))
        exported.remove(pipe)
        outputs["after"] = render(pipe, call)
        if name not in COMPILED:
            return outputs
        for part in ("unet", "transformer", "transformer_2"):
            if getattr(pipe, part, None) is None:
                continue
            if name == "modular_flux":  # diffusers asks for its model's truth value, which a wrapper does not have
                getattr(pipe, part).compile(backend="eager")
            else:
                setattr(pipe, part, torch.compile(getattr(pipe, part), backend="eager"))
        with exported.apply(pipe):
            outputs["compiled"] = render(pipe, call)
    torch.compiler.reset()
    return outputs


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    sys.path.append(str(folder))
    sys.modules.update(dict.fromkeys(["holdover", "pydantic", "xxhash", "skimage"]))
    with pytest.raises(ImportError):
        importlib.import_module("holdover")
    for each in sys.argv[2:]:
        np.savez(folder / each, **run(each))
