"""Plays many cases on both routes, overlapping their pauses without overloading the machine."""

import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait

from support import concurrently

from .cases import Case
from .judge import Finding, Pair, allowed_seconds, judge
from .play import Limit, Outcome, play
from .stage import Route, Stage

# Cases that are starting or moving bytes. One that pauses soon gives up its place.
BUSY_AT_ONCE = 4
OPEN_AT_ONCE = 250
# Once hangup has got a case right, a stock session that hangs is given only this much longer.
STOCK_GRACE_SECONDS = 5


class Suite:
    def __init__(self, stage: Stage, stock: Route, hangup: Route) -> None:
        self._stage, self._stock, self._hangup = stage, stock, hangup
        self._places = threading.Semaphore(BUSY_AT_ONCE)

    def run(self, cases: Mapping[int, Case]) -> dict[int, Finding]:
        """The longer a case waits, the nearer to the front it is moved, so that all end at about one time."""
        longest = 1 + max(case.waits for case in cases.values())
        order = sorted(cases, key=lambda number: number * (1 - cases[number].waits / longest))
        with ThreadPoolExecutor(OPEN_AT_ONCE) as pool:
            started = {}
            for number in order:
                self._places.acquire()
                started[number] = pool.submit(self._examine, cases[number])
            return {number: started[number].result() for number in cases}

    def _examine(self, case: Case) -> Finding:
        def replay(_: int) -> Pair:
            self._places.acquire()
            return self._pair(case)

        return judge(self._pair(case), lambda count: concurrently(replay, range(count)))

    def _pair(self, case: Case) -> Pair:
        """The caller holds a place, which this gives back."""
        stock_limit, hangup_limit = Limit(case), Limit(case)

        def stock() -> Outcome:
            outcome = play(self._stage, self._stock, case, stock_limit)
            if not outcome.wrong:
                hangup_limit.shorten(allowed_seconds(case, outcome.seconds))
            return outcome

        def hangup() -> Outcome:
            outcome = play(self._stage, self._hangup, case, hangup_limit)
            if not outcome.wrong:
                stock_limit.shorten(outcome.seconds + STOCK_GRACE_SECONDS)
            return outcome

        with ThreadPoolExecutor(2) as pool:
            both = [pool.submit(stock), pool.submit(hangup)]
            wait(both, timeout=1 if case.waits else 10)
            self._places.release()
            return Pair(case, both[0].result(), both[1].result())
