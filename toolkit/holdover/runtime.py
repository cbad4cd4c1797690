"""`attach`: putting a config to work on a pipeline."""

from typing import Any, Self

from holdover.config import Config
from holdover.engine import Engine
from holdover.exact.cache import Access
from holdover.exact.projections import ProjectionCache, check_names
from holdover.files import PathLike
from holdover.pipeline.hooks import Args, Boundary, Forward, Hooks, Kwargs, locked
from holdover.pipeline.parts import bind, check_pipeline
from holdover.pipeline.private import Pipeline
from holdover.pipeline.ranks import Group
from holdover.report import Report


def _check_config(pipe: Pipeline, config: object) -> None:
    if not isinstance(config, Config):
        raise TypeError(f"Expected a Config, got {type(config).__name__}. Use Config(steps=...) or Config.load(path).")
    if config.projections is not None:
        check_names(config.projections, pipe)


class Attachment:
    """A config at work on a pipeline. Use it as a context manager, or call `detach()`."""

    __slots__ = ("__weakref__", "_boundary", "_engine", "_pipe")  # so that a mistyped assignment raises

    def __init__(self, pipe: Pipeline, config: Config, group: Group | None = None) -> None:
        check_pipeline(pipe)
        _check_config(pipe, config)
        self._pipe = pipe
        self._engine = Engine(config, group=group)
        with locked(pipe):
            self._boundary: Boundary = Boundary.hold(pipe, self)
            earlier = self._boundary.handler
            self._boundary.handler = self
            if isinstance(earlier, Attachment):
                earlier.detach()

    @property
    def pipe(self) -> Pipeline:
        return self._pipe

    @property
    def config(self) -> Config:
        """Assign another to use it from the next call on. A cache whose settings stay keeps what it holds."""
        return self._engine.config

    @config.setter
    def config(self, config: Config) -> None:
        _check_config(self._pipe, config)
        with locked(self._pipe):
            if self._boundary.handler is not self:
                raise RuntimeError("This cache is detached, so no config can take effect. Call attach again.")
            self._engine.reconfigure(config)

    def __call__(self, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        with Hooks() as hooks:
            return self._engine.call(self._pipe, hooks, forward, bind(self._pipe, args, kwargs))

    def detach(self) -> None:
        """Leave the pipeline as it was and free every cached byte. The report keeps its counts."""
        with locked(self._pipe):
            if self._boundary.handler is self:
                self._boundary.handler = None
            self._boundary.release(self)
            self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.detach()

    def report(self) -> Report:
        return self._engine.report()

    def trace(self, cache: str) -> list[Access]:
        """Each lookup that one exact cache made in the latest call."""
        if cache not in self._engine.caches:
            raise ValueError(f"{cache!r} is not one of this config's caches: {', '.join(self._engine.caches)}.")
        return list(self._engine.caches[cache].trace)

    def _projections(self) -> ProjectionCache:
        cache = self._engine.caches.get("projections")
        if not isinstance(cache, ProjectionCache):
            raise ValueError("The projection cache is off in this config.")
        return cache

    def save_projections(self, path: PathLike) -> None:
        """Save the projections computed so far. One call covers its schedule."""
        with locked(self._pipe):
            self._projections().save(path)

    def load_projections(self, path: PathLike) -> None:
        """Start from a saved table. The next call checks it against the weights and settings."""
        with locked(self._pipe):
            self._projections().load(path)

    def __repr__(self) -> str:
        return repr(self.report())

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()


def attach(pipe: Pipeline, config: Config | None = None, *, group: Group | None = None) -> Attachment:
    """Cache the calls of `pipe` until the result is detached. Attaching again replaces the earlier config.

    `group` names the ranks that compute the denoiser together. It is needed only for collectives written by hand:
    those of DTensor and of diffusers' `enable_parallelism` are found.
    """
    return Attachment(pipe, Config() if config is None else config, group)
