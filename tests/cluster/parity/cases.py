"""What a session does, as plain data."""

from dataclasses import dataclass, fields
from typing import Literal

Client = Literal[
    "kubectl-spdy",
    "kubectl-websocket",
    "apiserver-v4",  # WebSocket v4, as the Python client speaks it
    "apiserver-v5",  # WebSocket v5, which pings as kubectl does but can be given less patience
    "direct-v4",
    "direct-spdy",
    "direct-go",  # SPDY with Go's default User-Agent, which a translating apiserver also sends
    "forward-spdy",
    "forward-websocket",
]
Order = Literal["read-first", "write-first", "echo", "deaf"]
Leaving = Literal["stays", "goodbye", "drop", "killed"]

# The most that hangup may delay an exit status, so that a translator can deliver the output before it.
HELD_STATUS_SECONDS = 15
TRICKLE_BYTES_PER_SECOND = 500


@dataclass(frozen=True)
class Deadlines:
    """hangup's deadlines in seconds. Pauses are chosen on both sides of each."""

    half_close: int
    dead_peer: int
    blind_stall: int

    def flags(self) -> list[str]:
        if self == DEFAULT:
            return []
        return [
            f"--half-close-timeout={self.half_close}s",
            f"--dead-peer-timeout={self.dead_peer}s",
            f"--blind-stall-timeout={self.blind_stall}s",
        ]


DEFAULT = Deadlines(half_close=30, dead_peer=60, blind_stall=300)
SHORT = Deadlines(half_close=2, dead_peer=4, blind_stall=10)


@dataclass(frozen=True)
class Transfer:
    """One exec, or one connection of a port-forward. Sizes are in bytes and times in seconds."""

    upload: int = 0
    download: int = 0
    # "echo" sends the upload back, whatever `download` says. A "deaf" command never reads or ends.
    order: Order = "read-first"
    # The command waits this long before it reads. With `trickles` it takes 500 bytes each second meanwhile.
    command_pause: float = 0
    trickles: bool = False
    # The client stops writing halfway through its upload.
    writer_pause: float = 0
    # The client stops reading once it has `reader_pause_at` bytes.
    reader_pause: float = 0
    reader_pause_at: int = 1
    reader_rate: int = 0
    # "goodbye" and "drop" leave once the upload is written, with and without the protocol's last frame.
    leaves: Leaving = "stays"
    killed_after: float = 0
    starts_after: float = 0
    exit_code: int = 0
    # A v5 client gives up when a pong takes this long. kubectl's own figure is 61.
    patience: float = 61

    def __str__(self) -> str:
        values = [(field, getattr(self, field.name)) for field in fields(self)]
        said = [f"{field.name}={value}" for field, value in values if value != field.default]
        return " ".join(said) or "empty"

    @property
    def output(self) -> int:
        return self.upload if self.order == "echo" else self.download

    @property
    def waits(self) -> float:
        """How long it takes at most on a machine that is infinitely fast."""
        reading = self.output / self.reader_rate if self.reader_rate else 0
        return self.starts_after + self.command_pause + self.writer_pause + self.reader_pause + reading


@dataclass(frozen=True)
class Case:
    """`copies` identical sessions at once. Only a port-forward has more than one transfer."""

    client: Client
    transfers: tuple[Transfer, ...]
    copies: int = 1

    def __str__(self) -> str:
        copies = f"{self.copies} of " if self.copies > 1 else ""
        return f"{copies}{self.client} " + " ".join(f"[{transfer}]" for transfer in self.transfers)

    @property
    def waits(self) -> float:
        return max(transfer.waits for transfer in self.transfers)

    @property
    def size(self) -> int:
        return self.copies * sum(transfer.upload + transfer.output for transfer in self.transfers)

    @property
    def may_be_held(self) -> bool:
        looks_translated = self.client in ("kubectl-websocket", "apiserver-v5", "direct-go")
        return looks_translated and self.transfers[0].output > 64 * 1024

    @property
    def racy(self) -> bool:
        """Whether a stock cluster is known to get this right only some of the time.

        It loses output that is still queued when a ping arrives, and input that is still queued when the
        client leaves. The kernel's buffers decide whether a stalled connection blocks a port-forward, and
        whether unread input keeps kubectl's pings back until it gives up.
        """
        first = self.transfers[0]
        shares_a_stall = len(self.transfers) > 1 and (first.order == "deaf" or first.waits > 0)
        starves_pings = self.client == "kubectl-websocket" and first.command_pause > first.patience
        queues = any(transfer.output > 64 * 1024 for transfer in self.transfers) or first.leaves != "stays"
        return shares_a_stall or starves_pings or queues


def single(client: Client, transfer: Transfer) -> Case:
    return Case(client, (transfer,))
