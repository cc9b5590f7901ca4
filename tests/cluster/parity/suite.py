"""Plays many cases on both routes, overlapping their pauses without overloading the machine."""

import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from support import concurrently

from .cases import Case, Episode
from .judge import Finding, Pair, allowed_seconds, judge, judge_together
from .play import Limit, Outcome, play
from .stage import Route, Stage
from .world import World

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

    def endure(self, world: World, episode: Episode) -> list[Finding]:
        """The suspects are replayed together, under the same upset again."""
        cases = [*episode.running, *episode.starting]

        def replay(places: list[int]) -> list[Pair]:
            return self._strike(world, episode, [(cases[it], it < len(episode.running)) for it in places])

        return judge_together(replay(list(range(len(cases)))), replay)

    def _strike(self, world: World, episode: Episode, cases: Sequence[tuple[Case, bool]]) -> list[Pair]:
        """Each case comes with whether it runs before the upset."""
        plays: dict[int, list[Future[Outcome]]] = {}

        def start(running: bool) -> None:
            awaited: list[Limit] = []
            for place, (case, runs_before) in enumerate(cases):
                if runs_before == running:
                    limits = Limit(case), Limit(case)
                    plays[place] = self._start(pool, case, *limits)
                    # On a busy machine a short restart could be over before a client has dialled.
                    awaited += limits if running or case.retries else ()
            for limit in awaited:
                limit.under_way.wait()

        with ThreadPoolExecutor(2 * len(cases)) as pool:
            start(running=True)
            with world.upset(episode):
                start(running=False)
                if episode.seconds:
                    time.sleep(episode.seconds)
                else:
                    wait([one for both in plays.values() for one in both])
        results = [[one.result() for one in plays[place]] for place in range(len(cases))]
        return [Pair(case, *both) for (case, _), both in zip(cases, results, strict=True)]

    def _examine(self, case: Case) -> Finding:
        def replay(_: int) -> Pair:
            self._places.acquire()
            return self._pair(case)

        return judge(self._pair(case), lambda count: concurrently(replay, range(count)))

    def _pair(self, case: Case) -> Pair:
        """The caller holds a place, which this gives back."""
        with ThreadPoolExecutor(2) as pool:
            both = self._start(pool, case, Limit(case), Limit(case))
            wait(both, timeout=1 if case.waits else 10)
            self._places.release()
            return Pair(case, both[0].result(), both[1].result())

    def _start(
        self, pool: ThreadPoolExecutor, case: Case, stock_limit: Limit, hangup_limit: Limit
    ) -> list[Future[Outcome]]:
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

        return [pool.submit(stock), pool.submit(hangup)]
