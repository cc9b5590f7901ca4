"""Slow readers get the end of their output when WebSocket reaches the node."""

import random
import time
from collections import Counter

from support import concurrently
from support.clients import WEBSOCKET
from support.runs import MB
from support.wire import translations

KB = 1000
SMALLEST, LARGEST = 100 * KB, 20 * MB


def sizes(count, largest):
    """From `largest` down to the smallest, in equal ratios."""
    return [round(largest * (SMALLEST / largest) ** (step / (count - 1))) for step in range(count)]


def test_downloads_are_whole(wire, scale, report):
    data = random.Random(3).randbytes(LARGEST)
    wire.put("box", "/tmp/download", data)
    hangup = wire.serve()
    pause = scale(14, 20)
    readers = {  # name: bytes a second, pause, sizes
        "at 100 kB/s": (100 * KB, 0, sizes(scale(3, 34), scale(1 * MB, LARGEST))),
        "at 1 MB/s": (MB, 0, sizes(scale(4, 33), scale(10 * MB, LARGEST))),
        f"after a pause of {pause} s": (0, pause, sizes(scale(5, 33), LARGEST)),
    }

    def download(case):
        reader, size, lab = case
        rate, wait, _ = readers[reader]
        run = WEBSOCKET.exec(lab, "box", f"head -c {size} /tmp/download", rate=rate, paused=True)
        time.sleep(wait)
        run.reading.set()
        code = run.finish(within=90 + (size / rate if rate else 0))
        return code, run.out == data[:size], repr(run)

    cases = [
        (reader, size, lab)
        for reader, (_, _, its) in readers.items()
        for size in its
        for lab in (wire.ours, wire.stock)
    ]
    tally, failures = Counter(), []
    for case, (code, whole, run) in zip(cases, concurrently(download, cases, at_once=30), strict=True):
        reader, size, lab = case
        tally[reader, lab, "whole" if whole else "silent" if code == 0 else "failed"] += 1
        if lab is wire.ours and (code != 0 or not whole):
            failures.append(f"{size} bytes {reader}: {run}")
    for reader, (_, _, its) in readers.items():
        ours, stock = (
            f"{tally[reader, lab, 'whole']} of {len(its)} whole, "
            f"{tally[reader, lab, 'silent']} short with exit 0"
            for lab in (wire.ours, wire.stock)
        )
        report(f"wire: downloads {reader}: {ours} with hangup; stock {stock}")
    assert not failures, "\n".join(failures)
    assert translations(hangup) == {"translated": len(cases) // 2}
