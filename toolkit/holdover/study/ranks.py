"""Sharing a study's calls among the ranks of a torch.distributed job."""

import datetime
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from pydantic import BaseModel

from holdover.pipeline.ranks import Group, is_distributed, is_under_torchrun
from holdover.study import progress
from holdover.study.calls import Call
from holdover.study.progress import OutOfTime

Reach = Callable[[float], None]  # takes the share of a call that is done


class Ranks:
    """With one process, every method is the plain local operation. Values travel as JSON, never as pickles."""

    def __init__(self, share: bool) -> None:
        if share and is_under_torchrun() and not dist.is_initialized():
            dist.init_process_group("gloo")
        self.rank = 0
        self.size = 1
        self._group: Group | None = None
        if share and is_distributed() and dist.get_world_size() > 1:
            self.rank = dist.get_rank()
            self.size = dist.get_world_size()
            # A rank may wait out another's long references. One that dies closes its socket, which ends the wait.
            group = dist.new_group(backend="gloo", timeout=datetime.timedelta(hours=24))
            assert isinstance(group, dist.ProcessGroup)  # every rank is a member
            self._group = group

    def _exchange(self, value: dict[str, object]) -> list[dict[str, Any]]:
        data = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        try:
            longest = torch.tensor(len(data))
            dist.all_reduce(longest, dist.ReduceOp.MAX, self._group)
            parts = [torch.empty(int(longest), dtype=torch.uint8) for _ in range(self.size)]
            padded = torch.nn.functional.pad(data, (0, int(longest) - len(data)), value=ord(" "))
            dist.all_gather(parts, padded, self._group)
        except RuntimeError as error:
            raise RuntimeError("Another rank stopped. Work that was finished is kept in the study's folder.") from error
        return [json.loads(part.numpy().tobytes()) for part in parts]

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """The sum of every rank's tensor, which is on the host."""
        if self._group is not None:
            dist.all_reduce(values, group=self._group)
        return values

    def merge[R: BaseModel](self, kind: type[R], work: Callable[[], dict[str, R]]) -> dict[str, R]:
        """The records that all ranks' `work` gave, by name."""
        if self._group is None:
            return work()
        shares = self.gather(lambda: {name: record.model_dump() for name, record in work().items()})
        return {name: kind.model_validate(record) for share in shares for name, record in share.items()}

    def gather[T](self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`, which must be plain values. If it fails on one, it fails on all."""
        if self._group is None:
            return [work()]
        try:
            result = work()
        except Exception as error:
            self._exchange({"error": f"{type(error).__name__}: {error}", "late": isinstance(error, OutOfTime)})
            raise
        answers = self._exchange({"result": result})
        for rank, answer in enumerate(answers):
            if "error" in answer:
                kind = OutOfTime if answer["late"] else RuntimeError
                raise kind(f"Rank {rank} stopped with {answer['error']}")
        return [answer["result"] for answer in answers]


def _reach(done: int, share: float) -> None:
    progress.current().reach(done + share)


class Dealer:
    """Deals a study's calls out among the ranks."""

    def __init__(self, ranks: Ranks, calls: Sequence[Call]) -> None:
        self.ranks = ranks
        self._owners = {call.key: index % ranks.size for index, call in enumerate(calls)}

    def owns(self, call: Call) -> bool:
        # Added seeds are dealt as they come, which is in the same order on every rank.
        owner = self._owners.setdefault(call.key, len(self._owners) % self.ranks.size)
        return owner == self.ranks.rank

    def each[R: BaseModel](
        self,
        calls: Sequence[Call],
        label: str,
        kind: type[R],
        known: Callable[[Call], R | None],
        work: Callable[[Call, Reach], R],
    ) -> list[R]:
        """A record for every call, from the rank that owns it: the one that is `known`, or else by `work`."""

        def own() -> dict[str, R]:
            mine = list(filter(self.owns, calls))
            records = {call.key: record for call in mine if (record := known(call)) is not None}
            missing = [call for call in mine if call.key not in records]
            if missing:
                progress.current().begin(label, len(missing))
            for done, call in enumerate(missing):
                records[call.key] = work(call, functools.partial(_reach, done))
            return records

        records = self.ranks.merge(kind, own)
        return [records[call.key] for call in calls]
