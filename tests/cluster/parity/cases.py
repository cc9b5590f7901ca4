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
    "python-v4",  # the Python client's own WebSocket library, to which a failed pong is an error
    "python-v5",
    "logs",  # kubectl logs. With a `command_pause` it follows the log for that long
    "removed-user",  # the CA of this caller has left the client CA file, so the right answer is 401
    "added-user",
]
Upset = Literal[
    "edited_ca", "kubelet_restart", "paused_node", "stuck_runtime", "stuck_kubelet", "outage", "crowd"
]
# How a CA is taken out of the client CA file.
Removal = Literal["deleted", "commented out", "body commented out", "body cut short"]
Order = Literal["read-first", "write-first", "echo", "deaf"]
Leaving = Literal["stays", "goodbye", "drop", "killed"]

# The most that hangup may delay an exit status, so that a translator can deliver the output before it.
HELD_STATUS_SECONDS = 15
TRICKLE_BYTES_PER_SECOND = 500
# The stage's log starts with this many numbered lines, and then gains one each second.
LOG_BACKLOG_LINES = 2000
LOG_LINE_BYTES = 1000


@dataclass(frozen=True)
class Deadlines:
    """Pauses are chosen on both sides of each of these, in seconds. With DEFAULT hangup gets no flags."""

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
    """One exec, attach or log, or one forwarded connection. Sizes are in bytes and times in seconds."""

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
    # The client reads nothing at first, not even a ping, so a short command has ended by then.
    first_read_after: float = 0
    # "goodbye" and "drop" leave once the upload is written, with and without the protocol's last frame.
    leaves: Leaving = "stays"
    killed_after: float = 0
    starts_after: float = 0
    exit_code: int = 0
    # A v5 client gives up when a pong takes this long. kubectl's own figure is 61.
    patience: float = 61
    # A raw terminal, which has no stderr and no end of input.
    terminal: bool = False
    # The command is the main process of a pod of its own, and begins with the first byte of the upload.
    attaches: bool = False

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
        pauses = self.command_pause + self.writer_pause + self.reader_pause + self.first_read_after
        return self.starts_after + pauses + reading


@dataclass(frozen=True)
class Case:
    """`copies` identical sessions at once. Only a port-forward has more than one transfer."""

    client: Client
    transfers: tuple[Transfer, ...]
    copies: int = 1
    # The client starts again after an error in the words that a stock node has while its kubelet restarts.
    retries: bool = False
    # In an upset world, how much later than its twin a session may end by chance, as when TCP backs off.
    leeway: float = 0

    def __str__(self) -> str:
        copies = f"{self.copies} of " if self.copies > 1 else ""
        retries = "with retries " if self.retries else ""
        return f"{copies}{self.client} {retries}" + " ".join(f"[{transfer}]" for transfer in self.transfers)

    @property
    def waits(self) -> float:
        return max(transfer.waits for transfer in self.transfers)

    @property
    def size(self) -> int:
        return self.copies * sum(transfer.upload + transfer.output for transfer in self.transfers)

    @property
    def may_be_held(self) -> bool:
        looks_translated = self.client in ("kubectl-websocket", "apiserver-v5", "python-v5", "direct-go")
        return looks_translated and self.transfers[0].output > 64 * 1024

    @property
    def racy(self) -> bool:
        """Whether a stock cluster is known to get this right only some of the time.

        It loses output that is still queued when a ping arrives, and input that is still queued when the
        client leaves. The kernel's buffers decide whether a stalled connection blocks a port-forward, and
        whether unread input keeps kubectl's pings back until it gives up. A terminal or a container that ends
        can lose its last output, and an upset meets each session at a different point.
        """
        first = self.transfers[0]
        shares_a_stall = len(self.transfers) > 1 and (first.order == "deaf" or first.waits > 0)
        starves_pings = self.client == "kubectl-websocket" and first.command_pause > first.patience
        queues = any(transfer.output > 64 * 1024 for transfer in self.transfers) or first.leaves != "stays"
        ends_abruptly = first.terminal or first.attaches
        return shares_a_stall or starves_pings or queues or ends_abruptly or self.leeway > 0


@dataclass(frozen=True)
class Episode:
    """An upset of the world. It strikes once the `running` cases are under way, and then the others start."""

    upset: Upset
    # With 0 it lasts until every case has ended.
    seconds: float
    running: tuple[Case, ...]
    starting: tuple[Case, ...]
    # The paused downloads on each route.
    crowd: int = 0
    removal: Removal | None = None

    def __str__(self) -> str:
        lasting = f" for {self.seconds} s" if self.seconds else ""
        crowd = f" of {self.crowd}" if self.crowd else ""
        return f"{self.upset}{lasting}{crowd}" + (f" ({self.removal})" if self.removal else "")


def single(client: Client, transfer: Transfer) -> Case:
    return Case(client, (transfer,))
