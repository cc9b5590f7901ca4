"""A session outlives its kubelet. It cannot outlive its runtime, and then fails with a reason."""

import hashlib
import random
import subprocess
from functools import partial

from support import NODE_IP, concurrently, eventually
from support.forward import PortForward, listen_in_pod
from support.runs import MB, Run, Terminal
from support.takeover import DEAF, closed_guards, node_guard, outcomes, sessions

ECHO_UNTIL_END = 'while read -r line && [ "$line" != end ]; do echo "$line"; done'
CRI_SECTION = '[plugins."io.containerd.grpc.v1.cri"]\n'


# Each of these generators is one session. It yields when it is open, and again when it has worked with the
# kubelet down. It ends once the kubelet is back.


def download(route, pod, digest):
    """Its reader pauses, so bytes are on their way when the kubelet dies."""
    script = "cat /tmp/data; until [ -e /tmp/back ]; do sleep 0.5; done; cat /tmp/data; exit 4"
    run = route.exec(pod, script, paused=True)
    yield
    run.reading.set()
    run.expect()
    yield
    assert run.finish() == 4, (route, run)
    half = len(run.out) // 2
    assert [hashlib.md5(part).hexdigest() for part in (run.out[:half], run.out[half:])] == [digest] * 2


def upload(route, pod, size):
    parts = [random.Random(seed).randbytes(size) for seed in range(3)]
    run = route.exec(pod, f"echo ready; head -c {3 * size} | md5sum; exit 5", subprocess.PIPE).expect(
        b"ready"
    )
    run.send(parts[0])
    yield
    run.send(parts[1])
    yield
    run.send(parts[2])
    digest = hashlib.md5(b"".join(parts)).hexdigest()
    assert (run.finish(), run.out.decode()) == (5, f"ready\n{digest}  -\n"), (route, run)


def terminal(route, pod):
    shell = Terminal(partial(route.client.start, route.lab, "exec", "-it", pod, "--", "sh")).expect(b"# ")
    shell.send(b"kept=6; echo $((kept * 6))s\r")
    shell.expect(b"36s")
    yield
    shell.send(b"echo $((kept * 7))s\r")
    shell.expect(b"42s")
    yield
    shell.send(b"exit $kept\r")
    assert shell.finish() == 6, (route, shell)


def attach(route, pod):
    run = Run(route.client.start(route.lab, "attach", "-i", pod, stdin=subprocess.PIPE))
    run.send(b"before\n")
    run.expect(b"before\n")
    yield
    run.send(b"meanwhile\n")
    run.expect(b"meanwhile\n")
    yield
    run.send(b"after\n")
    run.expect(b"after\n").send(b"end\n")
    assert (run.finish(), run.out) == (0, b"before\nmeanwhile\nafter\n"), (route, run)


def port_forward(route, pod):
    def echo(connection):
        data = random.randbytes(50_000)
        connection.sendall(data)
        with connection.makefile("rb") as reader:
            assert reader.read(len(data)) == data, route

    forward = PortForward(route.lab, route.client, pod, 8080)
    with forward.connect() as kept:
        for _ in range(2):
            echo(kept)
            with forward.connect() as new:
                echo(new)
            yield
        echo(kept)
    assert forward.alive, (route, forward)
    forward.process.terminate()


def test_every_kind_of_session_outlives_a_sigkill_and_a_restart_of_the_kubelet(cluster, scale, report):
    lab, size = cluster.lab, scale(1, 20) * MB
    pod, *attached = cluster.pods(1 + len(cluster.kubectls), ECHO_UNTIL_END)
    listen_in_pod(lab, pod, 8080, "cat")
    fill = f"head -c {size} /dev/urandom >/tmp/data; md5sum </tmp/data"
    digest = lab.kubectl("exec", pod, "--", "sh", "-c", fill).stdout.split()[0]
    hangup = cluster.serve()

    work = [download(route, pod, digest) for route in cluster.routes]
    work += [upload(route, pod, size // 4) for route in cluster.routes]
    for route, own_pod in zip(cluster.kubectls, attached, strict=True):
        work += [terminal(route, pod), attach(route, own_pod), port_forward(route, pod)]

    def advance():
        concurrently(lambda session: next(session, None), work)

    advance()
    eventually(lambda: sum(each["bytes_out"] > 0 for each in sessions(hangup)) == len(work), what="output")
    lab.kill("kubelet")
    try:
        advance()
    finally:
        lab.start("kubelet")
        cluster.wait_until_exec_works()
    lab.kubectl("exec", pod, "--", "touch", "/tmp/back")
    advance()

    cluster.check_execs()
    assert set(closed_guards(hangup)) == {"takeover"}
    report(f"takeover: all {len(work)} sessions outlive the kubelet, with downloads of {2 * size} bytes")


def test_a_killed_runtime_gives_255_and_its_successor_is_taken_over_wherever_it_listens(
    cluster, scale, report
):
    lab, hangup = cluster.lab, cluster.serve()
    config = lab.dir / "containerd.toml"
    stock = config.read_text()
    addresses = [*(["::1", NODE_IP][: scale(1, 2)]), "127.0.0.1"]

    def open_sessions(routes):
        pod = cluster.pod()  # A lab's pods may not outlive containerd 2.
        return concurrently(lambda route: route.exec(pod, DEAF).expect(b"ready"), routes)

    def restart_on(address):
        config.write_text(stock.replace(CRI_SECTION, f'{CRI_SECTION}stream_server_address = "{address}"\n'))
        if lab.running("containerd"):
            lab.kill("containerd")
        lab.start("containerd")
        cluster.wait_until_exec_works()

    try:
        for address in addresses:
            runs = open_sessions(cluster.routes)
            restart_on(address)
            assert cluster.runtime_listener()[0] == address
            for run in runs:
                assert run.finish(60) == 255 and b"hangup: " in run.err, run
                assert b"was lost before the command finished" in run.err, run
        for run in open_sessions(cluster.kubectls):
            run.process.kill()
    finally:
        if cluster.runtime_listener()[0] != addresses[-1]:
            restart_on(addresses[-1])
        config.write_text(stock)
    assert set(closed_guards(hangup)) == {"takeover"}
    assert outcomes(hangup)["taken_over"] == hangup.opened() and node_guard(hangup) == "takeover"
    report(f"takeover: a killed runtime gives 255 on {cluster.routes}, and is taken over on {addresses}")
