"""The cross-attention cache: the text projection and each block's K and V, computed once a prompt."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from holdover.exact.cache import Access, Budgeted, Scope
from holdover.exact.memo import Recalled
from holdover.exact.modules import DenoiserHooks, ModuleCache, obstacle
from holdover.exact.payoff import pays
from holdover.pipeline.hooks import Args, Forward, Kwargs
from holdover.pipeline.parts import denoisers
from holdover.pipeline.private import version
from holdover.pipeline.targets import text_modules
from holdover.settings import MIB, Bytes, is_unset

_NO_GAIN = "in a call this small, the check would take longer than the hits save (see CrossAttention.always)"


class CrossAttention(Budgeted):
    """Compute the text projection and every block's K and V once a prompt. Bit-identical."""

    budget: Bytes = 1536 * MIB
    always: bool = Field(False, exclude_if=is_unset)
    """Cache even a call that would be quicker without."""


class _Loan(NamedTuple):
    """A held result, and all that its key came from."""

    given: "weakref.ref[Tensor]"
    edits: int
    module_keys: dict[str, bytes] | None
    key: bytes
    output: Tensor

    def holds_for(self, given: Tensor, module_keys: dict[str, bytes] | None) -> bool:
        is_same = self.module_keys is module_keys and self.given() is given
        return is_same and self.edits == version(given) and not version(self.output)


class CrossAttentionCache(ModuleCache):
    """Only library code sees these results, and its edits show in a tensor's version. So they are lent, not copied."""

    def __init__(self, settings: CrossAttention) -> None:
        super().__init__(settings)
        self.settings = settings
        self.loans: dict[tuple[str, int], _Loan] = {}  # by the module, and its input's id
        self._borrowers: dict[bytes, str] = {}
        self._may_lend = True

    def install(self, scope: Scope) -> None:
        scope.hooks.callback(self._end_loans)
        for part, denoiser in denoisers(scope.pipe).items():
            parts = scope.survey.parts(denoiser)
            found = {f"{part}.{name}": module for name, module in text_modules(parts).items()}
            if not found:
                self.step_aside(f"no text cross-attention is known in {type(parts['']).__name__}")
            elif not (self.settings.always or pays(scope, parts, found)):
                self.step_aside(_NO_GAIN)
            elif reason := obstacle(scope.survey, denoiser):
                self.step_aside(reason)
            else:
                _LendingHooks(self, scope, denoiser, found, portable=False)

    def _end_loans(self) -> None:
        self.loans.clear()
        self._borrowers.clear()

    def _lend(self, name: str, key: bytes) -> Tensor | None:
        held = self.store.get(key)
        if type(held) is not Tensor:
            return None
        if version(held):  # it was edited while on loan
            self._may_lend = False
            self.loans.clear()
            self.store.discard(key)
        is_free = self._borrowers.setdefault(key, name) == name  # modules with equal weights share a key
        return held if self._may_lend and is_free else None

    def look_up(
        self,
        scope: Scope,
        name: str,
        key: bytes,
        work: Callable[[], Any],
        device: torch.device,
        check: Callable[[], None],
    ) -> Recalled:
        held = self._lend(name, key)
        if held is None:
            return super().look_up(scope, name, key, work, device, check)
        self.count_hit(scope, name, key)
        return Recalled(held, hit=True)

    def count_hit(self, scope: Scope, name: str, key: bytes) -> None:
        self.hits += 1
        self.trace.append(Access(name, scope.step(), (key,), 1, 0, 0.0))

    def keep(self, key: bytes, output: Any) -> int:
        dropped = self.store.evicted + self.store.rejected
        with torch.inference_mode(False):  # so that the copy counts its edits
            if isinstance(output, Tensor) and output.is_inference():
                output = output.clone()  # whose own count starts at one
            size = super().keep(key, output)
        if dropped != self.store.evicted + self.store.rejected:
            self.loans.clear()  # which would keep the memory
        return size


class _LendingHooks(DenoiserHooks):
    """A module that gets the very tensor that it got before returns the very same result, with no key to build."""

    _cache: CrossAttentionCache

    def _run_module(self, name: str, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        is_simple = len(args) == 1 and not kwargs
        loan = self._cache.loans.get((name, id(args[0]))) if is_simple else None
        if loan is None or not loan.holds_for(args[0], self._keys):
            return super()._run_module(name, forward, args, kwargs)
        self._cache.count_hit(self._scope, name, loan.key)
        return loan.output

    def _note_result(self, name: str, key: bytes, given: Tensor | None, output: Tensor) -> None:
        super()._note_result(name, key, given, output)
        if given is None or self._cache.store.get(key) is not output:
            return
        if (edits := version(given)) is not None:
            self._cache.loans[name, id(given)] = _Loan(weakref.ref(given), edits, self._keys, key, output)
