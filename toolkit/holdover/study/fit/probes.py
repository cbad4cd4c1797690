"""Running a group's plan beside a recorded run, to see how far its jumps fall from that."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from holdover.steps.plan import FittedPlan
from holdover.steps.planned import PlannedTrajectory
from holdover.steps.request import Request
from holdover.steps.route import Stop
from holdover.steps.terms import term, term_names
from holdover.study.fit.groups import Group
from holdover.study.recording import gram, without_blanks

Recorded = Callable[[int], Tensor]  # gives the latent before a step


def _left_alone(stepped: Tensor, latent: Tensor) -> Tensor | None:
    """The places that the pipeline did not overwrite between two steps, if any. One channel may agree by chance."""
    channels = 1 if latent.ndim > 3 else -1
    places = (latent == stepped.to(latent)).all(channels, keepdim=True)
    return places if places.any() else None


class Compared(PlannedTrajectory):
    """A group's plan, which can take the products of its terms and its error at any jump."""

    def __init__(self, group: Group, request: Request, recorded: Recorded, blank: Sequence[bool] = ()) -> None:
        plan = group.plan()
        policy = FittedPlan(noise=group.noise, plans=(plan,))
        route = policy.own_route(plan, request, group.offset)
        super().__init__(policy, plan, [Stop(0), *route] if group.offset else route, group.offset + plan.steps)
        self.needs_conditional = True
        self._lead_in = int(group.offset > 0)  # a jump that lands on the recorded latent where a tail starts
        self._anchor = group.anchor
        self._recorded = recorded
        self._blank = blank
        self._after_first_step: Tensor | None = None
        self._left_alone: Tensor | None = None  # by the pipeline, which puts back the known part when it inpaints

    def next_latent(
        self, latent: Tensor, stepped: Tensor, clean: Tensor | None = None, conditional: Tensor | None = None
    ) -> Tensor:
        if self.step == 2 and self._after_first_step is not None:
            self._left_alone = _left_alone(self._after_first_step, latent)
        stepped = super().next_latent(latent, stepped, clean, conditional)
        if self.step == 1:
            self._after_first_step = stepped.clone()
        return stepped

    def next_stop(self) -> Stop | None:
        return None if self.step == 1 else super().next_stop()  # the second pass shows what the pipeline overwrites

    def jump(self, index: int, terms: dict[str, Tensor]) -> Tensor:
        if index >= self._lead_in:
            return super().jump(index - self._lead_in, terms)
        self.forget()
        return self._recorded(self.step).to(terms["stepped"], copy=True)

    def _counted(self, row: Tensor) -> Tensor:
        if self._left_alone is not None:
            row = row * self._left_alone.to(row.device)
        return without_blanks(row, self._blank)

    def _usable(self, name: str) -> bool:
        if name.startswith("clean"):
            return self.plan.schedule.clipped
        return self.needs_solver or name != "stepped"

    def errors(self, latent: Tensor) -> Tensor:
        """Each sample's mean squared distance from the recorded latent."""
        error = latent.float() - self._recorded(self.step).to(latent.device)
        return self._counted(error).square().flatten(1).mean(1)

    @torch.no_grad()
    def products(self, terms: dict[str, Tensor]) -> tuple[list[str], Tensor]:
        """The names of the terms that a fit may use, and each sample's products of them and the anchor's error."""
        error = self._recorded(self.step).float() - terms[self._anchor].cpu().float()
        names = list(filter(self._usable, term_names(terms)))
        rows = list(map(self._counted, [*(term(name, terms) for name in names), error]))
        return names, torch.stack([gram(sample) for sample in zip(*rows, strict=True)])


class Probe(Compared):
    """Runs a plan up to its first unfitted jump, and hands over the products there."""

    def __init__(
        self,
        group: Group,
        request: Request,
        recorded: Recorded,
        blank: Sequence[bool],
        found: Callable[[list[str], Tensor], None],
    ) -> None:
        super().__init__(group, request, recorded, blank)
        self._wanted = len(group.mixes)
        self._is_done = not group.is_open
        self._found = found

    def computes(self) -> bool:
        is_needed = not self._is_done or self.step == 0 or self.step in self.forced
        return super().computes() and is_needed

    def next_latent(
        self, latent: Tensor, stepped: Tensor, clean: Tensor | None = None, conditional: Tensor | None = None
    ) -> Tensor:
        if not self._is_done:
            stepped = super().next_latent(latent, stepped, clean, conditional)
        if self.step == self.steps:  # what follows, such as a video's next chunk, starts from the recorded result
            return self._recorded(self.step).to(stepped, copy=True)
        return stepped

    def jump(self, index: int, terms: dict[str, Tensor]) -> Tensor:
        if index < self._lead_in + self._wanted:
            return super().jump(index, terms)
        self._is_done = True
        self._found(*self.products(terms))
        return terms["stepped"]


class Played(Compared):
    """Runs a fitted plan to its end, and adds each sample's error there to `final_errors`."""

    def __init__(self, group: Group, request: Request, recorded: Recorded, final_errors: list[float]) -> None:
        super().__init__(group, request, recorded)
        self._final_errors = final_errors

    def jump(self, index: int, terms: dict[str, Tensor]) -> Tensor:
        mixed = super().jump(index, terms)
        if self.step == self.steps:
            self._final_errors += self.errors(mixed).tolist()
        return mixed
