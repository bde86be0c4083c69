"""Failure agreement among the ranks of a process group. State is written only after all ranks report success.

A round is one attempt at a training step. Within it, each collective starts with a roll call: a small all-to-all in
which every rank says what it is about to do. A rank that has failed answers the next roll call with its error instead,
which ends the round for all. So nobody waits for it, nobody sends a message of the wrong size, and the group stays
usable.
"""

import hashlib
import json
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from graphkiln.compat import process_groups
from graphkiln.compat.pickling import PublicError
from graphkiln.runtime.collectives import transfers
from graphkiln.runtime.collectives.transfers import Transfer
from graphkiln.runtime.observers import on_pause

Result = TypeVar("Result")
Span = tuple[float, float]
_FAILED, _COMMIT = "failed", "the end of the step"
_rounds: dict[str, "Round"] = {}  # by group; a GPU's backward pass runs on another thread than its step


class RankError(PublicError, RuntimeError):
    """Another rank has failed, or the ranks disagree. Nothing has changed on any of them, and the group still works."""


class PeerLostError(PublicError, RuntimeError):
    """A rank has died or timed out, and the group is of no more use. If `partial`, this rank's state is too."""

    def __init__(self, cause: str, partial: bool) -> None:
        super().__init__(cause, partial)
        self.partial = partial

    def __str__(self) -> str:
        state = "This rank's state is partial" if self.partial else "The step has changed nothing on this rank"
        return (
            f"Another rank has died, or has not answered within the group's timeout. {state}. "
            f"Restart all ranks from a checkpoint. The cause: {self.args[0]}"
        )


class Refusal(Exception):
    """Another rank cannot run the step in this mode, so all ranks fall back together. `details` are that rank's."""

    def __init__(self, rank: int, details: Any) -> None:
        super().__init__(rank, details)
        self.rank, self.details = rank, details


class Traffic(NamedTuple):
    """Statistics of one call's collectives, without the roll calls. `hidden_seconds` overlapped with computation."""

    collectives: int = 0
    nbytes: int = 0  # of each one's operand or result, whichever is larger
    seconds: float = 0
    hidden_seconds: float = 0


class Answers(NamedTuple):
    contents: list[Any]  # each rank's, or only one if they are equal
    largest: int


class Round:
    """One attempt at a step. Its methods belong to the caller's thread, and queue their work behind earlier jobs."""

    def __init__(self, name: str) -> None:
        self.name, self._group = name, transfers.group_named(name)
        kind = process_groups.device_type_for_objects(self._group)
        self._device = torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)
        self.is_committed = False
        self._ending: Exception | None = None
        self._transfers: list[tuple[Span, int]] = []
        self._waits: list[Span] = []

    @contextmanager
    def current(self) -> Iterator[None]:
        if _rounds.setdefault(self.name, self) is not self:
            raise RuntimeError("Another step is running on this process group. Steps that share one must take turns.")
        try:
            yield
        finally:
            del _rounds[self.name]

    def compare(self, topic: str, content: Any, number: int = 0) -> Answers:
        """Tells all ranks each one's content, which is JSON data, and the largest of their numbers."""
        return self._queue(lambda: self._roll_call(topic, content, number), self._device).result()

    def vote(self) -> None:
        """Returns only if no rank has failed. From then on they all have to finish, so Ctrl-C waits."""
        on_pause.set(None)
        self.compare(_COMMIT, None)
        self.is_committed = True

    def announce(self, error: BaseException, refusal: Any = None) -> Exception | None:
        """Tells the others of this rank's error, or of a refusal's details. Gives what ended the round, if not that."""
        if self.is_committed:
            return None
        try:
            self.compare(_FAILED, [f"{type(error).__name__}: {error}".removesuffix(": "), refusal])
        except (RankError, PeerLostError, Refusal) as ending:
            return ending
        return None

    def start(self, transfer: Transfer) -> Future[None]:
        def job() -> None:
            self._roll_call(str(transfer))
            start = time.perf_counter()
            transfer.run()
            self._transfers.append(((start, time.perf_counter()), max(transfer.source.nbytes, transfer.target.nbytes)))

        return self._queue(job, transfer.source.device)

    def wait(self, job: Future[None]) -> None:
        start = time.perf_counter()
        job.result()
        self._waits.append((start, time.perf_counter()))

    @property
    def traffic(self) -> Traffic:
        spans = [span for span, _ in self._transfers]
        seconds = sum(stop - start for start, stop in spans)
        exposed = sum(max(min(a[1], b[1]) - max(a[0], b[0]), 0) for a in spans for b in self._waits)
        return Traffic(len(spans), sum(nbytes for _, nbytes in self._transfers), seconds, seconds - exposed)

    def _queue(self, job: Callable[[], Result], device: torch.device) -> Future[Result]:
        def unless_ended() -> Result:
            if not self._ending:
                try:
                    return job()
                except (RankError, Refusal) as error:
                    self._ending = PeerLostError(str(error), partial=True) if self.is_committed else error
                except RuntimeError as error:  # Gloo has no class of its own for a closed connection or a timeout.
                    self._ending = PeerLostError(str(error).partition("\n")[0], self.is_committed)
            raise self._ending

        return transfers.submit(unless_ended, device)

    def _to_all(self, mine: torch.Tensor, lengths: list[int]) -> list[torch.Tensor]:
        """Each pair of ranks talks directly, so that all of them notice a dead one at once."""
        count, theirs = len(lengths), torch.empty(sum(lengths), dtype=mine.dtype, device=self._device)
        dist.all_to_all_single(theirs, mine.repeat(count).to(self._device), lengths, [len(mine)] * count, self._group)
        transfers.wait_for(self._group, self._device)
        return list(theirs.cpu().split(lengths))

    def _roll_call(self, topic: str, content: Any = None, number: int = 0) -> Answers:
        text = json.dumps([topic, content]).encode()
        fingerprint = int.from_bytes(hashlib.blake2b(text, digest_size=7).digest())
        headers = self._to_all(torch.tensor([fingerprint, len(text), number], device="cpu"), [3] * self._group.size())
        fingerprints, lengths, numbers = zip(*(header.tolist() for header in headers), strict=True)
        if len(set(fingerprints)) == 1:
            return Answers([content], max(numbers))
        texts = self._to_all(torch.frombuffer(bytearray(text), dtype=torch.uint8), list(lengths))
        topics, contents = zip(*(json.loads(received.numpy().tobytes()) for received in texts), strict=True)
        self._raise_for_others(topics, contents)
        return Answers(list(contents), max(numbers))

    def _raise_for_others(self, topics: tuple[str, ...], contents: tuple[Any, ...]) -> None:
        """An error outweighs a refusal, and a rank's own outweighs another's of the same kind."""
        failed = {rank: contents[rank] for rank, topic in enumerate(topics) if topic == _FAILED}
        gravest = [rank for rank, (_, refusal) in failed.items() if refusal is None] or list(failed)
        if self._group.rank() in gravest:
            return
        if gravest:
            rank, (error, refusal) = gravest[0], failed[gravest[0]]
            if refusal is not None:
                raise Refusal(rank, refusal)
            raise RankError(f"Rank {rank} failed, so no rank has changed anything. It raised {error}")
        if others := [rank for rank, topic in enumerate(topics) if topic != topics[0]]:
            raise RankError(
                f"The ranks are out of step, so none has changed anything. Rank 0 is at {topics[0]}, "
                f"and rank {others[0]} is at {topics[others[0]]}."
            )


def round_on(group: str) -> Round:
    return _rounds[group]


def start(transfer: Transfer) -> Callable[[], None]:
    """Gives a function that waits for the result. Outside a round there is no roll call, as in eager PyTorch."""
    if current := _rounds.get(transfer.group):
        job = current.start(transfer)
        return lambda: current.wait(job)
    return transfers.submit(transfer.run, transfer.source.device).result
