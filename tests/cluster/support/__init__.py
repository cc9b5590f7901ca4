"""What the cluster tests share. The fixtures that hand these out are in conftest.py."""

from .hangup import Hangup, Metrics
from .lab import CONTROL_IP, NODE_IP, Lab, Protocol
from .leaks import LeakMeter
from .waiting import concurrently, eventually

__all__ = [
    "CONTROL_IP",
    "NODE_IP",
    "Hangup",
    "Lab",
    "LeakMeter",
    "Metrics",
    "Protocol",
    "concurrently",
    "eventually",
]
