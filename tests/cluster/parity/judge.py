"""Decides whether a difference between the two routes is hangup's fault or chance."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from support.runs import MB

from .cases import HELD_STATUS_SECONDS, Case
from .play import Outcome

REPLAYS_A_ROUND = 5
ROUNDS = 3
# A racy case counts when chance alone would make hangup look this bad less often than this.
SIGNIFICANCE = 0.025

Verdict = Literal["fine", "stock fails too", "not repeated", "fault"]


def allowed_seconds(case: Case, stock: float) -> float:
    """How long hangup may take: twice stock's working time, and room for a busy machine or debug build."""
    working = max(0, stock - case.waits)
    held = HELD_STATUS_SECONDS if case.may_be_held else 0
    return stock + working + 5 + case.size / (5 * MB) + held + case.leeway


@dataclass(frozen=True)
class Pair:
    case: Case
    stock: Outcome
    hangup: Outcome

    def __str__(self) -> str:
        return f"stock: {self.stock}; hangup: {self.hangup}"

    @property
    def hangup_failed(self) -> bool:
        late = not self.stock.wrong and self.hangup.seconds > allowed_seconds(self.case, self.stock.seconds)
        return late or bool(self.hangup.wrong)

    @property
    def suspect(self) -> bool:
        return self.hangup.corrupt or (self.hangup_failed and not self.stock.wrong)


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    first: Pair
    replays: Sequence[Pair] = ()

    def __str__(self) -> str:
        stock, hangup = _failures(self.replays)
        replayed = f"in {len(self.replays)} replays stock failed {stock} times and hangup {hangup}"
        return f"{self.first.case}\n    {self.first}\n    {replayed if self.replays else 'not replayed'}"


def judge(first: Pair, replay: Callable[[int], list[Pair]]) -> Finding:
    """`replay(count)` plays the same case that many times more on both routes."""
    return judge_together([first], lambda cases: replay(len(cases)))[0]


def judge_together(firsts: Sequence[Pair], replay: Callable[[list[int]], list[Pair]]) -> list[Finding]:
    """`replay(places)` plays the case at each of those places in `firsts`, so that they share one wait."""
    replays: list[list[Pair]] = [[] for _ in firsts]
    while True:
        verdicts = list(map(_verdict, firsts, replays))
        places = [place for place, verdict in enumerate(verdicts) if not verdict] * REPLAYS_A_ROUND
        if not places:
            return [Finding(it, firsts[place], replays[place]) for place, it in enumerate(verdicts) if it]
        for place, pair in zip(places, replay(places), strict=True):
            replays[place].append(pair)


def _verdict(first: Pair, replays: Sequence[Pair]) -> Verdict | None:
    """None asks for another round. The first pair was picked for looking bad, so it is not counted."""
    if not first.suspect:
        return "stock fails too" if first.hangup_failed else "fine"
    if any(pair.hangup.corrupt for pair in (first, *replays)):
        return "fault"
    if not replays:
        return None
    stock, hangup = _failures(replays)
    steady = not first.case.racy and stock == 0
    if (steady and hangup) or _chance(stock, hangup, len(replays)) < SIGNIFICANCE:
        return "fault"
    if hangup > stock and len(replays) < ROUNDS * REPLAYS_A_ROUND:
        return None
    return "stock fails too" if stock else "not repeated"


def _failures(pairs: Sequence[Pair]) -> tuple[int, int]:
    return sum(bool(pair.stock.wrong) for pair in pairs), sum(pair.hangup_failed for pair in pairs)


def _chance(stock: int, hangup: int, runs: int) -> float:
    """Fisher's exact test: how likely hangup is to get this many of the failures if the routes are alike."""
    failures = stock + hangup
    ways = sum(math.comb(runs, its) * math.comb(runs, failures - its) for its in range(hangup, failures + 1))
    return ways / math.comb(2 * runs, failures)
