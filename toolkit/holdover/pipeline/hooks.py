"""The one module that knows how to get between a diffusers pipeline and its parts.

It swaps an object's class for a subclass of the same name. Unlike a `forward` wrapper, that survives offloading,
sits outside `torch.compile`, and runs before any weights move.
"""

import copyreg
import functools
import inspect
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

Forward = Callable[..., Any]
Handler = Callable[[Forward, tuple[Any, ...], dict[str, Any]], Any]

_SLOT = "_holdover"
_DENOISER = re.compile(r"unet|.*transformer(_\d+)?")
_PROMPT = ("encoder_hidden_states", "pooled_proj", "cap_feats", "class_labels", "context", "text_")
_locks: weakref.WeakKeyDictionary[Any, threading.RLock] = weakref.WeakKeyDictionary()


class UnsupportedPipeline(TypeError):
    """Holdover cannot serve this pipeline as it stands."""


def _plain_copy(self: Any, protocol: int) -> tuple[Any, ...]:
    # A copy must not drive the original's run, so it gets the plain class and none of our state.
    vars(self).get(f"{_SLOT}_copied", lambda: None)()
    plain = next(cls for cls in type(self).__mro__ if vars(cls).get("__reduce_ex__") is not _plain_copy)
    state = {name: value for name, value in vars(self).items() if not name.startswith(_SLOT)}
    return copyreg._reconstructor, (plain, object, None), state  # type: ignore[attr-defined]


@functools.cache  # a new class on every call would make torch.compile start again
def _subclass(base: type, method: str) -> tuple[type, str]:
    slot = f"{_SLOT}_{len(base.__mro__)}"

    @functools.wraps(getattr(base, method))
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        forward = functools.partial(getattr(base, method), self)
        handler = None if torch.compiler.is_compiling() else self.__dict__.get(slot)
        return forward(*args, **kwargs) if handler is None else handler(forward, args, kwargs)

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base.__name__, (base,), {method: call, "__reduce_ex__": _plain_copy, **names}), slot


def _swap(obj: Any, method: str, handler: Handler) -> Callable[[], None]:
    base: Any = type(obj)
    subclass, slot = _subclass(base, method)
    vars(obj)[slot] = handler
    object.__setattr__(obj, "__class__", subclass)

    def undo() -> None:
        object.__setattr__(obj, "__class__", base)
        del vars(obj)[slot]

    return undo


class Hooks(ExitStack):
    """The interceptions of one pipeline call. They act on its thread only, and the latest runs first."""

    def __init__(self) -> None:
        super().__init__()
        self._thread: int | None = threading.get_ident()

    def intercept(self, obj: Any, handler: Handler, method: str = "__call__") -> None:
        def gate(forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if self._thread == threading.get_ident():
                return handler(forward, args, kwargs)
            return forward(*args, **kwargs)

        self.callback(_swap(obj, method, gate))

    def run(self, forward: Forward, call: inspect.BoundArguments) -> Any:
        """Make the pipeline call. `call_site` reads the stack no further than this frame."""
        return forward(*call.args, **call.kwargs)

    def on_copy(self, obj: Any, notify: Callable[[], None]) -> None:
        """Call `notify` if the pipeline copies an intercepted object."""
        vars(obj)[f"{_SLOT}_copied"] = lambda: self._thread == threading.get_ident() and notify()
        self.callback(vars(obj).pop, f"{_SLOT}_copied")

    def around_callbacks(self, call: inspect.BoundArguments, handler: Handler) -> None:
        """Route the user's step callbacks through `handler`. Whatever they call runs uncached."""

        def run(callback: Forward, /, *args: Any, **kwargs: Any) -> Any:
            thread, self._thread = self._thread, None
            try:
                return handler(callback, args, kwargs)
            finally:
                self._thread = thread

        for arguments, name in callbacks(call):
            if hasattr(arguments[name], "tensor_inputs"):  # pipelines read this from diffusers' callback classes
                self.callback(_swap(arguments[name], "__call__", lambda forward, a, k: run(forward, *a, **k)))
            else:
                arguments[name] = functools.partial(run, arguments[name])


def callbacks(call: inspect.BoundArguments) -> list[tuple[dict[str, Any], str]]:
    """The dict and key of each step callback in a call. The older `callback` often arrives through **kwargs."""
    extra = [call.arguments.get(p.name, {}) for p in call.signature.parameters.values() if p.kind is p.VAR_KEYWORD]
    return [
        (arguments, name)
        for arguments in (call.arguments, *extra)
        for name, value in arguments.items()
        if name.startswith("callback") and callable(value)
    ]


class Boundary:
    """The lasting hook on a pipeline's own call: it takes the locks, then hands over to the attached cache."""

    _changing = threading.Lock()

    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe
        self.handler: Handler | None = None
        self._holders: set[object] = set()
        self._undo = _swap(pipe, "__call__", self)

    @classmethod
    def find(cls, pipe: Any) -> "Boundary | None":
        return next((value for value in vars(pipe).values() if isinstance(value, cls)), None)

    @classmethod
    def hold(cls, pipe: Any, holder: object) -> "Boundary":
        with cls._changing:
            boundary = cls.find(pipe) or cls(pipe)
            boundary._holders.add(holder)
        return boundary

    def release(self, holder: object) -> None:
        with self._changing:
            if holder in self._holders:
                self._holders.remove(holder)
                if not self._holders:
                    self._undo()

    def __call__(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with locked(self.pipe):
            return forward(*args, **kwargs) if self.handler is None else self.handler(forward, args, kwargs)


@contextmanager
def locked(pipe: Any) -> Iterator[None]:
    """Hold every model of the pipeline, so that pipelines which share one take turns."""
    with ExitStack() as stack:
        for part in sorted([*map(unwrap, models(pipe).values()), pipe.scheduler], key=id):
            stack.enter_context(_locks.setdefault(part, threading.RLock()))
        yield


def unwrap(module: nn.Module) -> Any:
    return getattr(module, "_orig_mod", module)


def models(pipe: Any) -> dict[str, nn.Module]:
    return {name: part for name, part in vars(pipe).items() if isinstance(part, nn.Module)}


def denoisers(pipe: Any) -> dict[str, Any]:
    return {name: module for name, module in models(pipe).items() if _DENOISER.fullmatch(name)}


def step_models(pipe: Any) -> dict[str, nn.Module]:
    """The models that a skipped step leaves out: the denoisers, and a ControlNet that only feeds them."""
    return {name: module for name, module in models(pipe).items() if name == "controlnet"} | denoisers(pipe)


def check_pipeline(pipe: Any) -> None:
    name = type(pipe).__name__
    if not callable(pipe) or not hasattr(pipe, "components") or isinstance(pipe, type):
        raise UnsupportedPipeline(f"Expected a diffusers pipeline, got {name}.")
    if hasattr(pipe, "blocks"):
        raise UnsupportedPipeline(f"{name} is a modular pipeline. Load the model with DiffusionPipeline instead.")
    if not denoisers(pipe):
        raise UnsupportedPipeline(f"{name} has no `unet` or `transformer` to cache.")
    step = getattr(getattr(pipe, "scheduler", None), "step", None)
    if step is None or not {"timestep", "sample"} <= inspect.signature(step).parameters.keys():
        raise UnsupportedPipeline(f"{name} has no scheduler with a `step(model_output, timestep, sample)` to follow.")
    for part, module in denoisers(pipe).items():
        hooks = getattr(getattr(module, "_diffusers_hook", None), "hooks", {})
        if getattr(module, "is_cache_enabled", False) or any("cache" in hook for hook in hooks):
            raise UnsupportedPipeline(f"A diffusers cache is on. Turn it off with `pipe.{part}.disable_cache()`.")
        if getattr(module, "_is_cached", False):
            raise UnsupportedPipeline("cache-dit is on. Turn it off with `cache_dit.disable_cache(pipe)`.")


def call_site() -> tuple[tuple[Any, int], ...]:
    """The lines of pipeline code that led to the current call. They tell guidance branches apart."""
    lines = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not Hooks.run.__code__:
        lines.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return tuple(lines)


def prompt_arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments of a denoiser call that carry its prompt."""
    model: Any = type(unwrap(module))
    named = [*zip(_parameters(model), args, strict=False), *kwargs.items()]
    return [value for name, value in named if name.startswith(_PROMPT)]


@functools.cache
def _parameters(model: Any) -> list[str]:
    return list(inspect.signature(model.forward).parameters)[1:]


def pass_offload_turn(module: nn.Module) -> None:
    """Under model offload each model evicts the one before it. One that is not run must still do so."""
    previous = getattr(getattr(module, "_hf_hook", None), "prev_module_hook", None)
    if previous is not None and next(previous.model.parameters()).device.type != "cpu":
        previous.offload()


def can_idle(scheduler: Any) -> bool:
    """Whether `idle` leaves all that the pipeline reads from the scheduler as a real step would."""
    kind = type(scheduler)
    decoded = kind.__name__ in ("LCMScheduler", "SCMScheduler")  # their pipelines decode the second result
    return kind.__module__.startswith("diffusers.") and getattr(scheduler, "order", None) == 1 and not decoded


def idle(scheduler: Any, earlier: Any, latent: torch.Tensor) -> Any:
    """Pass a step without its arithmetic. The result is laid out like an `earlier` one, and holds `latent`."""
    if getattr(scheduler, "_step_index", None) is not None:
        scheduler._step_index += 1  # `scale_model_input` reads it
    if type(earlier) is tuple:  # as most pipelines ask for, and quicker
        return tuple(latent if isinstance(part, torch.Tensor) else part for part in earlier)
    return pytree.tree_map_only(torch.Tensor, lambda _: latent, earlier)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
