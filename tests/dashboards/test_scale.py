"""The rules and the first screen in a real Prometheus that holds a made-up half hour of 1,000 nodes."""

import json
import socket
import subprocess
import time

import pytest

import synthetic
from prometheus import Prometheus
from shipped import FIRST_SCREEN, RULES, fill
from synthetic import Node, cluster, per_hour, selector

NODES = 1000
MINUTES = range(31)
# A fifth of Prometheus's default, so that passing leaves room for more nodes.
MAX_SAMPLES = 10_000_000


@pytest.fixture
def prometheus(pytestconfig, tmp_path):
    if not pytestconfig.getoption("--full"):
        pytest.skip("runs only with --full")
    nodes = [Node(f"node-{n}", stranded_streams=per_hour(60 * (n % 100 == 0))) for n in range(NODES)]
    scraped = list(cluster(nodes, synthetic.shipped_config, MINUTES))
    start = int(time.time()) - 60 * MINUTES[-1]
    with open(tmp_path / "samples", "w") as samples:
        for name, labels, values in scraped:
            series = selector(name, labels)
            present = [(at, value) for at, value in enumerate(values) if value is not None]
            samples.writelines(f"{series} {value} {start + 60 * at}\n" for at, value in present)
        samples.write("# EOF\n")
    backfill = "promtool tsdb create-blocks-from openmetrics --quiet samples data"
    subprocess.run(backfill.split(), cwd=tmp_path, check=True)
    (tmp_path / "samples").unlink()

    with socket.create_server(("127.0.0.1", 0)) as free:
        client = Prometheus(free.getsockname()[1])
    flags = [f"--web.listen-address=127.0.0.1:{client.port}", f"--query.max-samples={MAX_SAMPLES}"]
    config = {"global": {"evaluation_interval": "10s"}, "rule_files": [str(RULES)]}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    command = [
        "prometheus",
        "--config.file=config.yaml",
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


def test_the_rules_and_the_first_screen_stay_small_with_1000_nodes(prometheus, capsys):
    deadline = time.monotonic() + 180
    while True:
        groups = prometheus.get("rules")["groups"]
        health = {rule["health"] for group in groups for rule in group["rules"]}
        if health == {"ok"} and prometheus.values("count(hangup:leak_verdict:code)") == [NODES]:
            break
        assert time.monotonic() < deadline, health
        time.sleep(1)
    lines = ["", f"The rules take {sum(group['evaluationTime'] for group in groups):.1f} s"]
    now = time.time()
    for panel in FIRST_SCREEN:
        began = prometheus.cpu_seconds()
        answers = [prometheus.draw(each, fill(each["expr"]), now - 60, now, 10) for each in panel["targets"]]
        seconds = prometheus.cpu_seconds() - began
        rows = max(len(answer["result"]) for answer in answers)
        lines.append(f"{panel['title']:36}{rows:5} series{seconds:6.1f} s of CPU")
        assert rows <= 10, panel["title"]
        if panel["title"] == "Unexplained kubelet descriptors":
            drawn = {row["metric"]["node"] for row in answers[0]["result"]}
            assert drawn == {f"node-{n}" for n in range(0, NODES, 100)}
    with capsys.disabled():
        print("\n".join(lines))
