"""A client for Prometheus's HTTP API on loopback."""

import http.client
import json
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode


@dataclass
class Prometheus:
    port: int
    network: Callable[[], AbstractContextManager[None]] = nullcontext

    def ready(self) -> bool:
        try:
            return self._send("GET", "/-/ready")[0] == 200
        except OSError:
            return False

    def cpu_seconds(self) -> float:
        page = self._send("GET", "/metrics")[1]
        return float(page.split(b"\nprocess_cpu_seconds_total ")[1].split()[0])

    def get(self, path: str, **parameters: object) -> Any:
        return self._data(*self._send("GET", f"/api/v1/{path}?{urlencode(parameters)}"))

    def post(self, path: str, **parameters: object) -> Any:
        return self._data(*self._send("POST", f"/api/v1/{path}", urlencode(parameters)))

    def values(self, query: str, **parameters: object) -> list[float]:
        return [float(row["value"][1]) for row in self.post("query", query=query, **parameters)["result"]]

    def draw(self, target: dict[str, Any], query: str, start: float, end: float, step: float) -> Any:
        """Runs a panel's query in the way that its target asks for."""
        if target.get("instant"):
            return self.post("query", query=query, time=end, stats="all")
        return self.post("query_range", query=query, start=start, end=end, step=step, stats="all")

    def _send(self, method: str, path: str, form: str | None = None) -> tuple[int, bytes]:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=180)) as connection:
            with self.network():
                connection.request(method, path, form, {"Content-Type": "application/x-www-form-urlencoded"})
            response = connection.getresponse()
            return response.status, response.read()

    @staticmethod
    def _data(status: int, body: bytes) -> Any:
        assert status == 200, body
        return json.loads(body)["data"]
