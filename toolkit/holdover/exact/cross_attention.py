"""The cross-attention cache: the text projection and each block's K and V, computed once a prompt."""

from holdover.exact.cache import Budgeted, Scope
from holdover.exact.modules import DenoiserHooks, ModuleCache, obstacle
from holdover.pipeline.parts import denoisers
from holdover.pipeline.targets import text_modules
from holdover.settings import MIB, Bytes


class CrossAttention(Budgeted):
    """Compute the text projection and every block's K and V once a prompt. Bit-identical."""

    budget: Bytes = 1536 * MIB


class CrossAttentionCache(ModuleCache):
    def install(self, scope: Scope) -> None:
        for part, denoiser in denoisers(scope.pipe).items():
            parts = scope.survey.parts(denoiser)
            found = {f"{part}.{name}": module for name, module in text_modules(parts).items()}
            if not found:
                self.step_aside(f"no text cross-attention is known in {type(parts['']).__name__}")
            elif reason := obstacle(scope.survey, denoiser):
                self.step_aside(reason)
            else:
                DenoiserHooks(self, scope, denoiser, found, portable=False)
