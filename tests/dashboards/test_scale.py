"""The dashboard's first screen against a real Prometheus that holds six made-up hours of 1,000 nodes."""

import socket
import subprocess
import time

import pytest

import synthetic
from prometheus import Prometheus
from shipped import FIRST_SCREEN, fill
from synthetic import Node, cluster, per_hour, selector

NODES = 1000
MINUTES = range(361)
# Aligned to six hours, so that promtool writes one block and reads its input once.
START = 1_700_006_400 // 21600 * 21600
END = START + 60 * MINUTES[-1] - 60
# A fifth of Prometheus's default, so that passing leaves room for more nodes.
MAX_SAMPLES = 10_000_000


@pytest.fixture
def prometheus(pytestconfig, tmp_path):
    if not pytestconfig.getoption("--full"):
        pytest.skip("runs only with --full")
    nodes = [Node(f"node-{n}", stranded_streams=per_hour(60 * (n % 100 == 0))) for n in range(NODES)]
    queries = " ".join(target["expr"] for panel in FIRST_SCREEN for target in panel["targets"])
    with open(tmp_path / "samples", "w") as samples:
        for name, labels, values in cluster(nodes, synthetic.shipped_config, MINUTES[:-1]):
            if name + "{" in queries:
                series = selector(name, labels)
                samples.writelines(f"{series} {value} {START + 60 * at}\n" for at, value in enumerate(values))
        samples.write("# EOF\n")
    backfill = "promtool tsdb create-blocks-from openmetrics --quiet --max-block-duration=6h samples data"
    subprocess.run(backfill.split(), cwd=tmp_path, check=True)
    (tmp_path / "samples").unlink()

    with socket.create_server(("127.0.0.1", 0)) as free:
        client = Prometheus(free.getsockname()[1])
    flags = [f"--web.listen-address=127.0.0.1:{client.port}", f"--query.max-samples={MAX_SAMPLES}"]
    (tmp_path / "empty.yaml").touch()
    command = [
        "prometheus",
        "--config.file=empty.yaml",
        "--storage.tsdb.path=data",
        "--log.level=warn",
        *flags,
    ]
    with subprocess.Popen(command, cwd=tmp_path) as server:
        try:
            deadline = time.monotonic() + 120
            while not client.ready():
                assert server.poll() is None and time.monotonic() < deadline, "Prometheus did not start"
                time.sleep(0.2)
            yield client
        finally:
            server.kill()


def test_the_first_screen_stays_small_with_1000_nodes(prometheus, capsys):
    lines = [""]
    for panel in FIRST_SCREEN:
        step = (END - START) // panel.get("maxDataPoints", 1)
        began = prometheus.cpu_seconds()
        answers = [prometheus.draw(each, fill(each["expr"]), START, END, step) for each in panel["targets"]]
        seconds = prometheus.cpu_seconds() - began
        rows = max(len(answer["result"]) for answer in answers)
        peak = max(answer["stats"]["samples"]["peakSamples"] for answer in answers)
        lines.append(f"{panel['title']:52}{rows:5} series{peak:10} samples at once{seconds:6.1f} s of CPU")
        assert 0 < rows <= (NODES if panel["type"] == "table" else 10), panel["title"]
        if panel["title"] == "Leaks" or "no live session" in panel["title"]:
            drawn = {row["metric"]["node"] for row in answers[0]["result"]}
            assert drawn == {f"node-{n}" for n in range(0, NODES, 100)}
    with capsys.disabled():
        print("\n".join(lines))
