"""A device's name, numerical settings, random state and clock."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

CPU = torch.device("cpu")


@functools.cache
def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return f"CPU ({torch.backends.cpu.get_cpu_capability()})"
    return device.type


def numerics(device: torch.device) -> dict[str, object]:
    """The settings under which equal weights and inputs can give other bits. Saved files are named after them."""
    backends: Any = torch.backends
    autocast = torch.is_autocast_enabled(device.type)
    settings: dict[str, object] = {
        "torch": str(torch.__version__),
        "hardware": hardware(device),
        "autocast": str(torch.get_autocast_dtype(device.type)) if autocast else None,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "attention": [backends.cuda.flash_sdp_enabled(), backends.cuda.mem_efficient_sdp_enabled()],
    }
    if device.type == "cuda":
        matmul = backends.cuda.matmul
        cudnn = backends.cudnn
        return settings | {
            "precision": [matmul.fp32_precision, cudnn.conv.fp32_precision],
            "reduction": [matmul.allow_bf16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction],
            "fp16 accumulation": matmul.allow_fp16_accumulation,
            "cudnn": [cudnn.enabled, cudnn.deterministic, cudnn.benchmark, backends.cuda.cudnn_sdp_enabled()],
        }
    mkldnn = backends.mkldnn
    precision = [mkldnn.enabled, mkldnn.matmul.fp32_precision, mkldnn.conv.fp32_precision]
    return settings | {"precision": precision, "threads": torch.get_num_threads()}


def random_state(device: torch.device) -> bytes:
    state = torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return state.numpy().tobytes()


def synchronize(device: torch.device | None) -> None:
    if device is not None and device.type != "cpu":
        torch.accelerator.synchronize(device)


def timed[T](work: Callable[[], T], device: torch.device | None) -> tuple[T, float]:
    """Run `work` and time it, waiting for `device` on both sides if one is given."""
    synchronize(device)
    start = time.perf_counter()
    result = work()
    synchronize(device)
    return result, time.perf_counter() - start
