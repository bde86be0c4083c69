"""Generates the native code of the thread pool.

`void fork_join(pool, entry, arguments, threads, team_size)` calls `entry(arguments, thread, count)` as thread 0 on the
calling thread, and at most once for each other number below a `count` of at most `threads`. Any member but thread 0
may be missing, so `entry` must never wait for one to arrive.

A lone caller borrows OpenMP's threads if the pool knows them, but never more than there are CPUs, since libgomp ends
the process if it cannot start one. Callers that overlap divide the CPUs evenly, and each recruits its share from the
pool's idle workers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from graphkiln.backends.cpu.codegen.emitter import LlvmFunction, Pointer, Register, Variable
from graphkiln.backends.cpu.executor.atomics import Words, call_address, spin_then_yield, wait_until
from graphkiln.backends.cpu.executor.workspace import LINE_WORDS
from graphkiln.ir.dtypes import DType

_YIELDS_WHILE_IDLE = 512
_CALLS_REMEMBERED = 4  # A caller that has just left counts for so many calls, since it is likely to be back.


class PoolField(IntEnum):
    FORK_JOIN = 0
    OPENMP_PARALLEL = 1  # zero without OpenMP
    OPENMP_THREAD_NUMBER = 2
    OPENMP_MEMBER = 3
    CPUS = 4
    WORKERS = 5
    WANTED_WORKERS = 6  # Python starts them before a later call.
    CALLERS = 7
    RECENT_CALLERS = 8  # times `_CALLS_REMEMBERED`
    MUTEX = LINE_WORDS
    CONDITION = 2 * LINE_WORDS
    MAILBOXES = 3 * LINE_WORDS  # a line for each worker


class MailboxField(IntEnum):
    OFFER = 0  # Zero while the worker is idle, then a job's address, and one more once the worker has accepted it.
    IS_ASLEEP = 1
    POOL = 2


class _JobField(IntEnum):
    ENTRY = 0
    ARGUMENTS = 1
    THREAD = 2  # For OpenMP, the function that gives it.
    COUNT = 3
    MAILBOX = 4


def emit_fork_join(function: LlvmFunction) -> None:
    pool = Words(function.pointer_parameter())
    entry, arguments, threads, team_size = (function.integer_parameter() for _ in range(4))
    present = (pool.add(PoolField.CALLERS, 1) + 1) * _CALLS_REMEMBERED
    recent = present.intrinsic("smax", pool.observe(PoolField.RECENT_CALLERS) - 1)
    pool.publish(PoolField.RECENT_CALLERS, recent)
    callers = (recent + (_CALLS_REMEMBERED - 1)) / _CALLS_REMEMBERED
    parallel = pool.observe(PoolField.OPENMP_PARALLEL)
    borrows = parallel.differs(0) & callers.equals(1) & (team_size <= pool[PoolField.CPUS])
    with function.when(borrows):
        # libgomp ends the threads that a smaller team leaves out, so the size stays, and those members just return.
        job = Words.on_stack(function, [entry, arguments, pool[PoolField.OPENMP_THREAD_NUMBER], threads])
        size, flags = team_size.convert("trunc", DType.I32), function.constant(0, DType.I32)
        call_address(parallel, pool[PoolField.OPENMP_MEMBER], job.start, size, flags)
    with function.when(~borrows):
        share = (pool[PoolField.CPUS].intrinsic("smax", threads) / callers).intrinsic("smax", 1)
        count = share.intrinsic("smin", threads)
        pool.raise_to(PoolField.WANTED_WORKERS, (count - 1) * callers)
        with _recruited(pool, entry, arguments, count):
            call_address(entry, arguments, function.constant(0), count)
    pool.add(PoolField.CALLERS, -1)


def emit_openmp_member(function: LlvmFunction) -> None:
    job = Words(function.pointer_parameter())
    callee = Words.at_address(job[_JobField.THREAD]).start.name
    thread = function.emit(f"call i32 {callee}()", DType.I32).convert("sext", DType.I64)
    with function.when(thread < job[_JobField.COUNT]):
        call_address(job[_JobField.ENTRY], job[_JobField.ARGUMENTS], thread, job[_JobField.COUNT])


@contextmanager
def _recruited(pool: Words, entry: Register, arguments: Register, count: Register) -> Iterator[None]:
    """Offers the members' jobs to idle workers. Afterwards it takes back the open offers, and waits for the others."""
    function = entry.function
    jobs = Words(Pointer(function, function.instruction(f"alloca i64, {count * LINE_WORDS}, align 64")))
    members, has_sleepers = Variable(function.constant(1)), Variable(function.constant(False, DType.BOOL))
    with function.loop(0, pool.observe(PoolField.WORKERS)) as worker, function.when(members.get() < count):
        mailbox = Words(pool.at(worker * LINE_WORDS + PoolField.MAILBOXES))
        job = Words(jobs.at(members.get() * LINE_WORDS))
        for field, value in zip(_JobField, (entry, arguments, members.get(), count, mailbox.address()), strict=True):
            job[field] = value
        with function.when(mailbox.replace(MailboxField.OFFER, 0, job.address())):
            members.set(members.get() + 1)
            with function.when(mailbox.observe(MailboxField.IS_ASLEEP).differs(0)):
                mailbox.publish(MailboxField.IS_ASLEEP, 0)
                has_sleepers.set(True)
    with function.when(has_sleepers.get()), _locked(pool):
        function.call("pthread_cond_broadcast", [pool.at(PoolField.CONDITION)], DType.I32)
    yield
    with function.loop(1, members.get()) as member:
        job = Words(jobs.at(member * LINE_WORDS))
        mailbox, offer = Words.at_address(job[_JobField.MAILBOX]), job.address()
        with function.when(mailbox.observe(MailboxField.OFFER).equals(offer)):
            mailbox.replace(MailboxField.OFFER, offer, 0)
        wait_until(function, lambda: mailbox.observe(MailboxField.OFFER).differs(offer + 1))


def emit_worker(function: LlvmFunction) -> None:
    mailbox = Words(function.pointer_parameter())
    pool = Words.at_address(mailbox[MailboxField.POOL])

    def has_offer() -> Register:
        return mailbox.observe(MailboxField.OFFER).differs(0)

    with function.repeat():
        spin_then_yield(function, has_offer, _YIELDS_WHILE_IDLE)
        with function.when(~has_offer()):
            # Say so, then look again: either the caller sees the sleeper, or the worker sees the offer.
            mailbox.raise_to(MailboxField.IS_ASLEEP, 1)
            with function.when(~has_offer()), _locked(pool), function.repeat() as awake:
                function.leave_if(mailbox.observe(MailboxField.IS_ASLEEP).equals(0), awake)
                function.call("pthread_cond_wait", [pool.at(PoolField.CONDITION), pool.at(PoolField.MUTEX)], DType.I32)
            mailbox.publish(MailboxField.IS_ASLEEP, 0)
        offer = mailbox.observe(MailboxField.OFFER)
        with function.when(offer.differs(0)), function.when(mailbox.replace(MailboxField.OFFER, offer, offer + 1)):
            job = Words.at_address(offer)
            call_address(job[_JobField.ENTRY], job[_JobField.ARGUMENTS], job[_JobField.THREAD], job[_JobField.COUNT])
            mailbox.publish(MailboxField.OFFER, 0)


@contextmanager
def _locked(pool: Words) -> Iterator[None]:
    function = pool.start.function
    function.call("pthread_mutex_lock", [pool.at(PoolField.MUTEX)], DType.I32)
    yield
    function.call("pthread_mutex_unlock", [pool.at(PoolField.MUTEX)], DType.I32)
