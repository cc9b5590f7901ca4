"""Draws cases from a seed. A case depends only on the seed, its number and the deadlines."""

import math
import random
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar, get_args

from support.runs import MB

from .cases import (
    DEFAULT,
    LOG_BACKLOG_LINES,
    LOG_LINE_BYTES,
    TRICKLE_BYTES_PER_SECOND,
    Case,
    Client,
    Deadlines,
    Episode,
    Leaving,
    Order,
    Removal,
    Transfer,
    Upset,
    single,
)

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
PYTHON_CLIENTS: dict[Client, float] = {"python-v4": 1, "python-v5": 1}
KUBECTLS: dict[Client, float] = {"kubectl-spdy": 1, "kubectl-websocket": 1}
# The least and the most seconds that an upset lasts, with default deadlines and with short ones.
UPSET_SECONDS: dict[Upset, tuple[tuple[float, float], tuple[float, float]]] = {
    "edited_ca": ((0, 0), (0, 0)),
    "kubelet_restart": ((2, 4), (1, 2)),
    "paused_node": ((9, 15), (1, 2)),
    "stuck_runtime": ((35, 42), (1, 2)),
    "stuck_kubelet": ((35, 42), (1, 2)),
    "outage": ((72, 80), (0.5, 1)),
    "crowd": ((0, 0), (0, 0)),
}
# The upsets add about 20.
SHORT_RUN_SESSIONS = 80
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
        draw.plain: 55,
        draw.terminal: 8,
        draw.attach: 3,
        draw.logs: 6,
        draw.python: 5,
        draw.late_python: 2 * pausing,
        draw.late_command: 4 * pausing,
        draw.slow_client: 4 * pausing,
        draw.leaver: 4 * pausing,
        draw.forward: 10,
        draw.forward_with_a_stall: 1.5 * pausing,
        draw.crowd: 1.5,
    }
    return draw.weighted(kinds)()


def episode(seed: int, upset: Upset, deadlines: Deadlines) -> Episode:
    return _Draw(f"{seed}/{upset}", deadlines).episode(upset)


class _Draw(random.Random):
    def __init__(self, seed: str, deadlines: Deadlines) -> None:
        super().__init__(seed)
        self.deadlines = deadlines

    def plain(self) -> Case:
        return single(self.weighted(EXEC_CLIENTS), self.transfer())

    def terminal(self) -> Case:
        transfer = self.transfer(MB)
        return single(self.weighted(EXEC_CLIENTS), replace(transfer, terminal=True))

    def attach(self) -> Case:
        """An attach does not learn the exit code."""
        transfer = Transfer(max(1, self.size(MB)), self.size(MB), attaches=True, terminal=self.random() < 0.3)
        return single(self.weighted(EXEC_CLIENTS), transfer)

    def logs(self) -> Case:
        size = max(1, self.size(LOG_BACKLOG_LINES * LOG_LINE_BYTES))
        paused = Transfer(download=self.randint(MB, 2 * MB), reader_pause=self.pause())
        cases = {single("logs", Transfer(download=size)): 3, single("logs", paused): 1}
        return self.weighted(cases | {self.follower(self.pause()): 1})

    def follower(self, seconds: float) -> Case:
        lines = math.ceil(seconds)
        return single("logs", Transfer(download=(lines + 1) * LOG_LINE_BYTES, command_pause=lines))

    def python(self) -> Case:
        transfer = Transfer(self.size(50_000), self.size(3 * MB), exit_code=self.code())
        return single(self.weighted(PYTHON_CLIENTS), replace(transfer, terminal=self.random() < 0.2))

    def late_python(self) -> Case:
        return self.late_reader(self.weighted(PYTHON_CLIENTS), self.pause())

    def late_reader(self, client: Client, pause: float) -> Case:
        # An operator who shortens --half-close-timeout asks hangup not to wait for such a reader.
        pause = pause if self.deadlines == DEFAULT else self.deadlines.half_close / 4
        size = self.between(50_000, 200_000)
        return single(client, Transfer(download=size, first_read_after=pause, exit_code=self.code()))

    def episode(self, upset: Upset) -> Episode:
        full = self.deadlines == DEFAULT
        seconds = round(self.uniform(*UPSET_SECONDS[upset][not full]), 1)
        outlasting = round(seconds + (5 if full else 1), 1)
        running = self.bystanders(outlasting)
        # The stock path fails most of what runs through a restart, which leaves little to compare.
        if full and upset != "kubelet_restart":
            running.append(self.late_reader("python-v4", outlasting))
        else:
            running = [self.choice(running)]
        starting = self.newcomers(upset)[: 3 if full else 2]
        crowd, removal = 0, None
        if upset == "edited_ca":
            starting = [single("removed-user", Transfer()), single("added-user", Transfer())]
            removal = self.choice(get_args(Removal)[2:] if full else get_args(Removal)[:2])
        if upset == "crowd":
            crowd = self.randint(36, 44) if full else 3
            # Past the 61 s for which kubectl waits for a pong, which is stuck behind the upload.
            late = Transfer(self.randint(6 * MB, 8 * MB), command_pause=70 if full else 1)
            starting[0] = single("kubectl-websocket", late)
        leeway = max(seconds, 5)
        running, starting = ([replace(it, leeway=leeway) for it in its] for its in (running, starting))
        return Episode(upset, seconds, tuple(running), tuple(starting), crowd, removal)

    def bystanders(self, pause: float) -> list[Case]:
        """Sessions that stay open for `pause`."""
        quiet = Transfer(max(1, self.size(50_000)), max(1, self.size(50_000)), command_pause=pause)
        client = self.weighted(EXEC_CLIENTS)
        others = [
            single(client, replace(quiet, terminal=True)),
            single(client, replace(quiet, attaches=True)),
            single(self.weighted(FORWARD_CLIENTS), quiet),
        ]
        command = single(self.weighted(EXEC_CLIENTS), replace(quiet, exit_code=self.code()))
        return [command, self.follower(pause), self.choice(others)]

    def newcomers(self, upset: Upset) -> list[Case]:
        retries = upset == "kubelet_restart"
        clients = KUBECTLS if retries else EXEC_CLIENTS | PYTHON_CLIENTS
        small = Transfer(self.size(50_000), self.size(50_000), exit_code=self.code())
        cases = [
            single(self.weighted(clients), small),
            single("logs", Transfer(download=self.randint(1, 50_000))),
            single(self.weighted(clients), replace(small, terminal=True)),
        ]
        return [replace(case, retries=retries) for case in cases]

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

    def transfer(self, largest: int = LARGEST) -> Transfer:
        orders: dict[Order, float] = {"read-first": 3, "write-first": 1, "echo": 1}
        order = self.weighted(orders)
        upload, download = self.size(largest), 0 if order == "echo" else self.size(largest)
        return Transfer(upload, download, order, exit_code=self.code())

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
