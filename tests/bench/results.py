"""Rounds in rotating order, and the figures that they yield."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from peers import Peer

# figure -> peer -> one value a round
Results = dict[str, dict[str, list[float]]]


def no_results() -> Results:
    return defaultdict(lambda: defaultdict(list))


def in_turns(peers: list[Peer], rounds: int) -> Iterator[tuple[int, Peer]]:
    for turn in range(rounds):
        first = turn % len(peers)
        for peer in peers[first:] + peers[:first]:
            yield turn + 1, peer


def record(results: Results, turn: int, peer: Peer, figures: dict[str, float]) -> None:
    for figure, value in figures.items():
        results[figure][peer.name].append(value)
        print(f"round {turn}, {peer.name}: {figure.strip()} = {number(value)}", file=sys.stderr)


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def spread(ours: list[float], theirs: list[float], target: float | None) -> str:
    """The range of the ratio within single rounds, and whether the ratio of the medians meets its target."""
    text = ""
    if len(ours) == len(theirs) > 1:
        by_round = [our / their for our, their in zip(ours, theirs, strict=True)]
        text += f" ({min(by_round):.2f} to {max(by_round):.2f})"
    if target:
        text += f", target {target}: {'met' if median(ours) / median(theirs) <= target else 'MISSED'}"
    return text
