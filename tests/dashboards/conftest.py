"""Options of the dashboard's checks."""

from typing import Any


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--full", action="store_true", help="also query a Prometheus that holds 1,000 nodes")
