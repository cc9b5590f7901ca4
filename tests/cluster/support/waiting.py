"""Waiting without fixed sleeps, and for many things at once."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")


def eventually(
    read: Callable[[], Value], holds: Callable[[Value], object] = bool, *, within: float = 60, what: str = ""
) -> Value:
    """Polls `read` until its value `holds`, and returns that value. Fails with the last one."""
    deadline = time.monotonic() + within
    while not holds(value := read()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {within} s for {what or 'a condition'}; last saw {value!r}")
        time.sleep(0.1)
    return value


def concurrently(work: Callable[[Item], Value], items: Iterable[Item], *, at_once: int = 64) -> list[Value]:
    """Like `map`, on threads."""
    pool = ThreadPoolExecutor(at_once)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
