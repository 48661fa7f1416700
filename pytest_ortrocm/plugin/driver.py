"""When items run. Ours are launched together and reported as they finish; other tests run before or after them."""

import signal
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager

import pytest

from pytest_ortrocm.engine.job import Job
from pytest_ortrocm.helpers.program import NO_DEBUGGER
from pytest_ortrocm.model.result import Case, Problem, Result
from pytest_ortrocm.plugin import planning
from pytest_ortrocm.plugin.context import Context, Entry, entry_key
from pytest_ortrocm.plugin.dispatch import Dispatch, Plan
from pytest_ortrocm.plugin.marker import batch_key
from pytest_ortrocm.plugin.plan import show_plan
from pytest_ortrocm.plugin.workers import Turnstile
from pytest_ortrocm.schedule.supply import Placement, Skip
from pytest_ortrocm.words import printable


class Driver:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.config = context.config
        self.turnstile = Turnstile(context)
        self._dispatch: Dispatch | None = None
        self._in_own_loop = False
        self._signal: int | None = None
        self._next: Entry | None = None
        self._open: tuple[object, Job, list[Entry]] | None = None  # a batch that is fed one test at a time

    def dispatch(self, session: pytest.Session) -> Dispatch:
        self._dispatch = self._dispatch or Dispatch(self.context, session)
        return self._dispatch

    @pytest.hookimpl(wrapper=True, specname="pytest_runtestloop")
    def pytest_runtestloop_ending_on_sigterm(self) -> Generator[None, object, object]:
        """SIGTERM, which CI systems send to cancel, is taken as Ctrl-C is, so that the results so far are reported."""
        ours = bool(self.context.entries) or self.config.pluginmanager.has_plugin("dsession")
        with _handling([signal.SIGTERM] * ours, signal.default_int_handler):
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        option, entries = self.config.getoption, self.context.entries
        if session.testsfailed and not option("continue_on_collection_errors"):
            return None
        if self.context.option("plan"):
            show_plan(self.context)
            return True
        if not entries or self.context.is_worker or option("collectonly") or option("setuponly", False):
            return None
        others = [item for item in session.items if entry_key not in item.stash]
        if others and others[0] is session.items[0]:
            self._run_others(session, others)
            others = []
        self._run_ours(session, entries)
        self._run_others(session, others)
        return True

    def _run_others(self, session: pytest.Session, items: Sequence[pytest.Item]) -> None:
        for number, item in enumerate(items, 1):
            self.config.hook.pytest_runtest_protocol(item=item, nextitem=items[number] if number < len(items) else None)
            _check_stop(session)

    def _run_ours(self, session: pytest.Session, entries: list[Entry]) -> None:
        dispatch, plans = self.dispatch(session), []
        for entry in entries:
            plan = None if planning.held_back_by_marks(entry.item) else planning.admit(self.context, entry)
            if isinstance(plan, Plan):
                plans.append((entry, plan))
            else:
                entry.fresh = plan
                self._report(entry)
                _check_stop(session)
        if plans and (self.config.getoption("usepdb", False) or self.config.getoption("trace", False)):
            raise pytest.UsageError(f"--pdb or --trace with {plans[0][0].item.nodeid}: {NO_DEBUGGER}")
        owed = {entry for entry, _ in plans}
        self._in_own_loop = True
        with _handling([signal.SIGINT, signal.SIGTERM], self._on_signal):
            try:
                dispatch.submit(plans)
                while owed and (dispatch.ready or not dispatch.closed):
                    if not dispatch.ready:
                        self._pump(dispatch)
                    elif (entry := dispatch.ready.popleft()) in owed:
                        owed.remove(entry)
                        self._report(entry)
                        if not self._signal:
                            _check_stop(session)
                        dispatch.reported(entry)
            finally:
                if owed and not dispatch.closed:
                    self.context.stopped_early = [run.job.label for run in dispatch.engine.snapshot()[0]]
                dispatch.close()
        if self._signal:
            raise KeyboardInterrupt(signal.Signals(self._signal).name)

    def _on_signal(self, number: int, _frame: object) -> None:
        """The first ends the launches and reports them. A second leaves at once: the keepers need no help."""
        if self._signal:
            raise KeyboardInterrupt
        self._signal = number
        if self._dispatch:
            self._dispatch.inbox.put(lambda: None)

    def _pump(self, dispatch: Dispatch) -> None:
        dispatch.pump()
        if self._signal or self.turnstile.told_to_stop():
            dispatch.close()

    def _report(self, entry: Entry) -> None:
        self.config.hook.pytest_runtest_protocol(item=entry.item, nextitem=None)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        if entry_key not in item.stash:
            with self.turnstile.other_test():
                return (yield)
        self._next = nextitem.stash.get(entry_key, None) if nextitem and not self._in_own_loop else None
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None]:
        """A batch's last test answers for how its launch ended, even if a hook here has skipped that test."""
        entry = item.stash.get(entry_key, None)
        try:
            yield
        finally:
            if entry and not (self._open and self._next and batch_key(self._next) == self._open[0]):
                self._end_launches(entry)
        if not (entry and self._dispatch) or entry.manifest:
            return
        failures: list[Case | Problem] = [*self._dispatch.unclaimed]
        if isinstance(unread := entry.fresh, Result) and unread.failed:
            failures += [*unread.cases, *unread.problems]
        entry.fresh, self._dispatch.unclaimed = None, []
        if failures:
            text = "\n\n".join(failure.detail or failure.message for failure in failures)
            pytest.fail(printable(self.context.redact(text)), pytrace=False)

    def take(self, entry: Entry) -> Result | Skip:
        """The item's result. Under xdist, and for a rerun, this launches it and waits."""
        dispatch = self.dispatch(entry.item.session)
        if not entry.manifest and isinstance(entry.shown, Result) and entry.shown.cases and entry.shown.problems:
            return entry.shown  # it answers for its whole launch, which running it alone would not put to the test
        if entry.fresh is None and not dispatch.closed:
            plan = planning.admit(self.context, entry)
            if isinstance(plan, Plan):
                self._launch(dispatch, entry, plan)
            else:
                entry.fresh = plan
        while entry.fresh is None and not dispatch.closed:
            self._pump(dispatch)
        stopped = Skip("the run was stopped", None)
        if isinstance(entry.fresh, Result) and entry.fresh.interrupted and not self._in_own_loop:
            entry.fresh = stopped
        entry.shown, entry.fresh = entry.fresh or entry.shown or stopped, None
        return entry.shown

    def _launch(self, dispatch: Dispatch, entry: Entry, plan: Plan) -> None:
        key, again = batch_key(entry), entry.shown is not None
        if again or not (self._open and self._open[0] == key and self._open[1] in dispatch.active):
            self._end_launches(entry)
            self.turnstile.enter(entry)
            if self.turnstile.told_to_stop():
                dispatch.close()
                return
            if again or self._in_own_loop or not isinstance(plan, Placement):
                dispatch.submit([(entry, plan)], urgent=True)
                return
            owed: list[Entry] = []
            peers = [entry, *(peer for peer in self.context.entries if peer is not entry and batch_key(peer) == key)]
            self._open = key, dispatch.batch(peers, plan, owed), owed
            dispatch.start([self._open[1]], urgent=True)
        _, job, owed = self._open
        owed.append(entry)
        follows = self._next and batch_key(self._next) == key and not planning.held_back_by_marks(self._next.item)
        job.feed(planning.turn(entry, self._next if follows else None))
        self._next = self._next if follows else None

    def _end_launches(self, entry: Entry) -> None:
        """Outside our own loop, nothing may go on running once pytest has moved to something else."""
        if self._in_own_loop or not (dispatch := self._dispatch):
            return
        if self._open:
            self._open[1].feed(None)
            self._open = None
        while dispatch.active and not dispatch.closed:
            self._pump(dispatch)
        dispatch.ready.clear()
        dispatch.reported(entry)
        self.turnstile.leave()

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """Our launches keep the time themselves, and do not count the wait for GPUs."""
        return True if entry_key in item.stash else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.shouldfail:
            self.turnstile.tell_all_to_stop()
        if self._dispatch:
            self._dispatch.close()
        self.turnstile.leave()


def _check_stop(session: pytest.Session) -> None:
    if session.shouldfail:
        raise session.Failed(session.shouldfail)
    if session.shouldstop:
        raise session.Interrupted(session.shouldstop)


@contextmanager
def _handling(numbers: list[signal.Signals], handler: "signal._HANDLER") -> Iterator[None]:
    in_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if in_main}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)
