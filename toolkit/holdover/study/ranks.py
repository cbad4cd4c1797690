"""Sharing a study's calls among the ranks of a torch.distributed job."""

import datetime
import json
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from holdover.study.progress import OutOfTime


class Ranks:
    """With one process, every method is the plain local operation. Values travel as JSON, never as pickles."""

    def __init__(self, share: bool) -> None:
        if share and dist.is_available() and dist.is_torchelastic_launched() and not dist.is_initialized():
            dist.init_process_group("gloo")
        self.rank, self.size, self._group = 0, 1, None
        if share and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            # A rank may wait out another's long references. One that dies closes its socket, which ends the wait.
            self._group = dist.new_group(backend="gloo", timeout=datetime.timedelta(hours=24))

    def _exchange(self, value: Any) -> list[Any]:
        data = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        try:
            longest = torch.tensor(len(data))
            dist.all_reduce(longest, dist.ReduceOp.MAX, self._group)
            parts = [torch.empty(int(longest), dtype=torch.uint8) for _ in range(self.size)]
            dist.all_gather(parts, torch.nn.functional.pad(data, (0, int(longest) - len(data)), value=32), self._group)
        except RuntimeError as error:
            raise RuntimeError("Another rank stopped. Work that was finished is kept in the study's folder.") from error
        return [json.loads(part.numpy().tobytes()) for part in parts]

    def gather(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result of `work`. If it fails on one, it fails on all."""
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
                raise (OutOfTime if answer["late"] else RuntimeError)(f"Rank {rank} stopped with {answer['error']}")
        return [answer["result"] for answer in answers]
