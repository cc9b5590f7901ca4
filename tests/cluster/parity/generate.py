"""Draws cases from a seed. A case depends only on the seed, its number and the deadlines."""

import math
import random
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from support.runs import MB

from .cases import TRICKLE_BYTES_PER_SECOND, Case, Client, Deadlines, Leaving, Order, Transfer, single

Choice = TypeVar("Choice")

EXEC_CLIENTS: dict[Client, float] = {
    "kubectl-spdy": 3,
    "kubectl-websocket": 4,
    "apiserver-v4": 3,
    "direct-v4": 1,
    "direct-spdy": 1,
    "direct-go": 1,
}
FORWARD_CLIENTS: dict[Client, float] = {"forward-spdy": 1, "forward-websocket": 1}
LARGEST = 50 * MB
# Frames, buffers and windows end at these sizes.
EDGES = [1 << power for power in (14, 15, 16, 18, 19, 20)]


def cases(seed: int, sessions: int, deadlines: Deadlines) -> dict[int, Case]:
    """Cases by number, with at least `sessions` sessions between them."""
    drawn: dict[int, Case] = {}
    while sessions > 0:
        drawn[len(drawn)] = latest = case(seed, len(drawn), deadlines)
        sessions -= latest.copies
    return drawn


def case(seed: int, number: int, deadlines: Deadlines) -> Case:
    draw = _Draw(f"{seed}/{number}", deadlines)
    # Long pauses keep megabytes in the kernel's buffers for minutes, so a run can afford fewer of them.
    pausing = 1 if deadlines.blind_stall > 60 else 5
    kinds = {
        draw.plain: 70,
        draw.late_command: 4 * pausing,
        draw.slow_client: 4 * pausing,
        draw.leaver: 4 * pausing,
        draw.forward: 10,
        draw.forward_with_a_stall: 1.5 * pausing,
        draw.crowd: 1.5,
    }
    return draw.weighted(kinds)()


class _Draw(random.Random):
    def __init__(self, seed: str, deadlines: Deadlines) -> None:
        super().__init__(seed)
        self.deadlines = deadlines

    def plain(self) -> Case:
        return single(self.weighted(EXEC_CLIENTS), self.transfer())

    def late_command(self) -> Case:
        pause, upload = self.pause(), self.size_that_waits()
        trickles = self.random() < 0.25 and upload > (pause + 1) * TRICKLE_BYTES_PER_SECOND
        transfer = Transfer(
            upload, self.size(MB), command_pause=pause, trickles=trickles, exit_code=self.code()
        )
        return single(self.weighted(EXEC_CLIENTS), transfer)

    def slow_client(self) -> Case:
        size, code = self.size_that_waits(), self.code()
        pause_at = self.choice([1, self.randint(1, size)])
        reader = Transfer(download=size, reader_pause=self.pause(), reader_pause_at=pause_at, exit_code=code)
        transfers = {
            reader: 4,
            replace(reader, upload=size, download=0, order="echo"): 1,
            replace(reader, upload=self.size_that_waits(), order="write-first"): 1,
            Transfer(download=size, reader_rate=math.ceil(size / self.pause()), exit_code=code): 2,
            Transfer(upload=size, writer_pause=self.pause(), exit_code=code): 2,
        }
        return single(self.weighted(EXEC_CLIENTS), self.weighted(transfers))

    def leaver(self) -> Case:
        client = self.weighted(EXEC_CLIENTS)
        ways: list[Leaving] = ["killed"] if client.startswith("kubectl") else ["goodbye", "drop", "killed"]
        leaves = self.choice(ways)
        # hangup may drop what a departed client left unread for --blind-stall-timeout, so stay below that.
        while (pause := self.pause()) >= self.deadlines.blind_stall:
            pass
        transfer = Transfer(self.size_that_waits(), command_pause=pause, leaves=leaves)
        if leaves == "killed":
            transfer = replace(transfer, killed_after=round(self.uniform(0, pause), 1))
        elif self.random() < 0.25:
            transfer = replace(transfer, command_pause=0)
        return single(client, transfer)

    def forward(self) -> Case:
        return Case(self.weighted(FORWARD_CLIENTS), self.connections(self.randint(1, 5)))

    def forward_with_a_stall(self) -> Case:
        size = self.size_that_waits()
        stalls = [
            # From 5 or 6 MB a deaf connection blocks a stock port-forward as well.
            Transfer(upload=self.randint(4 * MB, 5_500_000), order="deaf"),
            Transfer(upload=size, download=1, command_pause=self.pause()),
            Transfer(download=size, reader_pause=self.pause()),
        ]
        others = (Transfer(self.size_that_waits(), 1), *self.connections(self.randint(0, 2)))
        later = [replace(other, starts_after=2) for other in others]
        return Case(self.weighted(FORWARD_CLIENTS), (self.choice(stalls), *later))

    def crowd(self) -> Case:
        transfer = Transfer(self.size(MB), self.size(32_000), command_pause=self.choice([0, 2]))
        return Case(self.weighted(EXEC_CLIENTS), (transfer,), copies=self.randint(5, 20))

    def transfer(self) -> Transfer:
        orders: dict[Order, float] = {"read-first": 3, "write-first": 1, "echo": 1}
        order = self.weighted(orders)
        return Transfer(self.size(), 0 if order == "echo" else self.size(), order, exit_code=self.code())

    def connections(self, count: int) -> tuple[Transfer, ...]:
        """A connection has no exit code. Each gets an answer, which shows that the server is done."""
        return tuple(Transfer(self.size(), max(1, self.size())) for _ in range(count))

    def size(self, largest: int = LARGEST) -> int:
        sizes = {
            (0, 0): 20,
            (1, 100_000): 56,
            ((edge := self.choice(EDGES)) - 1, edge + 1): 10,
            (100_000, 3 * MB): 11,
            (3 * MB, LARGEST - 1): 2.7,
            (LARGEST, LARGEST): 0.3,
        }
        return min(largest, self.between(*self.weighted(sizes)))

    def size_that_waits(self) -> int:
        """Mostly about what the buffers on the way can hold, where a pause makes a difference."""
        sizes = {(1, MB): 2, (MB, 3 * MB): 2, (3 * MB, 7 * MB): 4, (7 * MB, 20 * MB): 2}
        return self.between(*self.weighted(sizes))

    def between(self, low: int, high: int) -> int:
        return low if low == high else round(math.exp(self.uniform(math.log(low), math.log(high))))

    def pause(self) -> float:
        """Somewhat shorter or longer than one of the deadlines."""
        deadline = self.choice(
            [self.deadlines.half_close, self.deadlines.dead_peer, self.deadlines.blind_stall]
        )
        margin = min(0.4 * deadline, 20) * self.uniform(0.75, 1)
        return round(deadline + self.choice([-margin, margin]), 1)

    def code(self) -> int:
        return self.choice([0, 0, 0, 1, 7, 130])

    def weighted(self, weights: Mapping[Choice, float]) -> Choice:
        return self.choices(list(weights), list(weights.values()))[0]
