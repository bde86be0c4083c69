"""A straight-line sequence of kernels at concrete sizes: its launches, their streams and its CUDA graphs."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from graphkiln.backends.gpu.codegen.assembler import Launch
from graphkiln.backends.gpu.codegen.launches import LARGEST_NARROW_TOTAL, launch_name
from graphkiln.backends.gpu.cost_model import BYTES_PER_SECOND, GENERATED_FLOPS, LAUNCH_SECONDS
from graphkiln.backends.gpu.executor.arguments import OPEN_GATE, STATUS, TABLE, Arguments, mailbox_places, mailbox_words
from graphkiln.backends.gpu.executor.contexts import STREAMS, Action, ExecutionContext
from graphkiln.backends.gpu.executor.library import call_routine, tensor_at
from graphkiln.backends.gpu.executor.races import check_races
from graphkiln.backends.gpu.executor.streams import Access, Work, assign_streams
from graphkiln.backends.gpu.executor.unroller import NUMBER, Place, Placed
from graphkiln.ir.ops.views import strides_of
from graphkiln.ir.symbolic import Size, evaluate
from graphkiln.memory.streams import Task
from graphkiln.runtime.observers import Lap
from graphkiln.runtime.plan import Plan
from graphkiln.runtime.program import evaluator
from graphkiln.runtime.settings import is_verifying

_MOST_GRAPHS = 8
_LIBRARY_STREAMS = 2


class _Instance(NamedTuple):
    """One use of a kernel."""

    placed: Placed
    name: str
    sizes: dict[str, int]
    accesses: list[Access]  # one for each argument


class _Step(NamedTuple):
    make: Callable[[Arguments], Action]
    work: Work
    phase: int | None = None


class StepList:
    """Turns kernels into launches and rows of the argument table. `scalars` has the bytes at each host address."""

    def __init__(
        self,
        plan: Plan,
        launches: Mapping[str, Launch],
        size: Callable[[Size], int],
        context: ExecutionContext,
        scalars: Mapping[int, int],
    ) -> None:
        self.steps: list[_Step] = []
        self.rows: list[Place] = []
        self.baked: set[int] = set()  # the bases that a captured graph holds, where kernels read them from the table
        self.written: set[int] = set()
        self._plan, self._launches, self._size, self.context = plan, launches, size, context
        self.scalars, self._mailbox, self._first_row = scalars, mailbox_places(scalars), mailbox_words(scalars)

    def add_block(self, block: Sequence[Placed]) -> None:
        zeroed, first = list[Access](), len(self.steps)
        for _, members in itertools.groupby(block, lambda placed: placed.step.phase):
            phase = list(members)
            launch = self._launches[launch_name([self._plan.codes[placed.step.code].name for placed in phase])]
            instances = [self._instance(placed, launch) for placed in phase]
            if launch["call"]:
                self._add_library_call(instances[0], launch["call"])
            else:
                self._add_kernels(instances, launch)
                zeroed += (use.accesses[number] for use in instances for number in launch["accumulators"][use.name])
        if zeroed:  # They lie side by side.
            whole = zeroed[0]._replace(start=min(x.start for x in zeroed), stop=max(x.stop for x in zeroed))
            self.baked.add(whole.space)
            zeroing = functools.partial(_zeroing, self.context, whole)
            self.steps.insert(first, _Step(zeroing, Work([whole], LAUNCH_SECONDS)))

    def _instance(self, placed: Placed, launch: Launch) -> _Instance:
        code, sizes = self._plan.codes[placed.step.code], self._plan.sizes_of(placed.step, self._size, placed.chunk)
        self.written.update(place.base for place in placed.places[code.operands :])
        places, accesses = tuple(self._mailbox.get(place.base, place) for place in placed.places), []
        for number, (place, nbytes) in enumerate(zip(places, launch["bytes"][code.name], strict=True)):
            (base, start), length = (STATUS, 8) if place.base == NUMBER else (place, evaluate(nbytes, sizes))
            accesses.append(Access(base, start, start + length, number >= code.operands))
        return _Instance(placed._replace(places=places), code.name, sizes, accesses)

    def _work(self, instances: Sequence[_Instance]) -> Work:
        accesses, seconds = list[Access](), LAUNCH_SECONDS
        for (step, *_), _, sizes, own in instances:
            accesses += own + [Access(TABLE, 0, 8, False)] * step.writes_state
            moving = sum(access.stop - access.start for access in own) / BYTES_PER_SECOND
            seconds += max(moving, evaluate(self._plan.codes[step.code].flops, sizes) / GENERATED_FLOPS)
        return Work(accesses, seconds)

    def _add_kernels(self, instances: Sequence[_Instance], launch: Launch) -> None:
        """Uses of one kernel share a launch only if they have as many units, so a phase may need several."""
        groups, wide = dict[str, dict[int, list[_Instance]]](), launch["wide"]
        for instance in instances:
            code = self._plan.codes[instance.placed.step.code]
            units = max(evaluate(code.units, instance.sizes), 0)
            groups.setdefault(instance.name, {}).setdefault(units, []).append(instance)
            wide |= evaluate(code.cycles, {name: abs(n) for name, n in instance.sizes.items()}) > LARGEST_NARROW_TOTAL
        for chosen in itertools.zip_longest(*(groups[name].items() for name in sorted(groups)), fillvalue=(0, [])):
            blocks, numbers = 0, []
            for units, equals in chosen:
                numbers += [blocks, max(units, 1), self._first_row + len(self.rows)]
                blocks += units * len(equals)
                for (step, places, _), _, sizes, _ in equals:
                    self.rows += [STATUS if step.writes_state else OPEN_GATE, *places]
                    self.rows += (Place(NUMBER, size) for size in sizes.values())
            if blocks:
                make = functools.partial(_kernel, self.context, launch, wide, blocks, numbers)
                work = self._work([instance for _, equals in chosen for instance in equals])
                self.steps.append(_Step(make, work, instances[0].placed.step.phase))

    def _add_library_call(self, instance: _Instance, call: Mapping[str, Any]) -> None:
        (step, places, _), results = instance.placed, call["results"]
        views = [*((result.shape, strides_of(result.shape), 0) for result in results), *call["views"]]
        numbers, dtypes = (*range(-len(results), 0), *call["arguments"]), (*(x.dtype for x in results), *call["dtypes"])
        operands, size = [], evaluator(instance.sizes)
        for number, dtype, view in zip(numbers, dtypes, views, strict=True):
            (base, start), (shape, strides, offset) = places[number], view
            start += size(offset) * dtype.itemsize
            operands.append((base, start, dtype, list(map(size, shape)), list(map(size, strides))))
            self.baked.add(base)
        accesses, seconds, _ = self._work([instance])
        make = functools.partial(_library_call, self.context, call, operands)
        self.steps.append(_Step(make, Work(accesses, seconds + 2 * LAUNCH_SECONDS, _LIBRARY_STREAMS), step.phase))

    def add_reply(self) -> bool:
        """The mailbox comes back as soon as it is final, so the host can prepare the next call during this one."""
        writers = [
            n for n, step in enumerate(self.steps) if any(x.space == TABLE and x.writes for x in step.work.accesses)
        ]
        work = Work([Access(TABLE, 0, 8 * self._first_row, False)], 4 * LAUNCH_SECONDS)
        step = _Step(lambda arguments: Action(arguments.reply if writers else arguments.acknowledge), work)
        self.steps.insert(writers[-1] + 1 if writers else 0, step)
        return bool(writers)


def _kernel(
    context: ExecutionContext, launch: Launch, wide: bool, blocks: int, numbers: list[int], arguments: Arguments
) -> Action:
    return Action(context.kernel(launch, wide, blocks, arguments.table, numbers), is_generated=True)


def _zeroing(context: ExecutionContext, what: Access, arguments: Arguments) -> Action:
    def issue(stream: int, overlaps: bool) -> None:
        context.zero(int(arguments.bases[what.space]) + what.start, what.stop - what.start, stream)

    return Action(issue)


def _library_call(
    context: ExecutionContext, call: Mapping[str, Any], operands: Sequence[Any], arguments: Arguments
) -> Action:
    def tensors() -> Iterator[Any]:
        for base, offset, dtype, shape, strides in operands:
            yield tensor_at(int(arguments.bases[base]) + offset, dtype, shape, strides, context.device)

    def issue(stream: int, overlaps: bool) -> None:
        with context.on_stream(stream):
            call_routine(call["routine"], list(tensors()), call["settings"])

    return Action(issue)


class Run:
    """Launches a finished list of steps: one by one at first, and as a CUDA graph once its addresses recur."""

    def __init__(self, listed: StepList) -> None:
        self._context, self._expects_reply, self._steps = listed.context, listed.add_reply(), listed.steps
        self._arguments = Arguments(listed.context, listed.rows, listed.scalars, listed.written)
        self._baked = sorted(listed.baked)
        self._upload, self._actions = Action(self._arguments.upload), [x.make(self._arguments) for x in self._steps]
        self.works = [step.work for step in self._steps]
        self._addresses: Sequence[int] = ()
        self._replays: dict[tuple[int, ...], Callable[[], None] | None] = {}

    def __call__(self, addresses: Sequence[int], laps: list[Lap] | None = None) -> int:
        """Queues the work, and returns its status. With `laps`, it also waits, and adds them, named by their phases."""
        arguments = self._arguments
        arguments.wait()
        if addresses != self._addresses:
            self._addresses = ()
            arguments.relocate(addresses)
            self._graph_key = tuple([addresses[base] for base in self._baked if base != TABLE])
            self._addresses = list(addresses)
        arguments.refresh()
        try:
            if laps is None:
                (self._replays.get(self._graph_key) or self._new_replay())()
            else:
                self._time(laps)
            return arguments.take_reply() if self._expects_reply else 0
        except KeyboardInterrupt:
            self._context.wait_for_caller_stream()
            if arguments.has_reply:
                arguments.take_reply()  # The device has changed its share of the state.
            raise

    def _time(self, laps: list[Lap]) -> None:
        """The launches run back to back, and have only just ended."""
        lengths = [int(seconds * 1e9) for seconds in self._context.timed(self._upload, self._actions)]
        edges = itertools.accumulate(lengths, initial=time.monotonic_ns() - sum(lengths))
        spans = zip(self._steps, itertools.pairwise(edges), strict=True)
        laps += (Lap(step.phase, *span) for step, span in spans if step.phase is not None)

    @functools.cached_property
    def tasks(self) -> list[Task]:
        tasks = assign_streams(self.works, STREAMS)
        if is_verifying():
            check_races(self.works, tasks)
        return tasks

    def _new_replay(self) -> Callable[[], None]:
        """A graph is worth capturing once the addresses that it holds have come up twice."""
        if self._graph_key in self._replays:
            replay = self._replays[self._graph_key] = self._context.captured(self._upload, self._actions, self.tasks)
            return replay
        if len(self._replays) >= _MOST_GRAPHS:
            del self._replays[min(self._replays, key=lambda key: self._replays[key] is not None)]
        self._replays[self._graph_key] = None
        return lambda: self._context.run_in_order([self._upload, *self._actions])
