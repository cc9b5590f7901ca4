"""containerd 2 kills a command whose connection just closes. hangup's own cuts spare it."""

import time

import pytest

from support.clients import PYTHON_V4, SPDY, WEBSOCKET
from support.ops import command
from support.wire import closes

CLIENTS = [WEBSOCKET, SPDY, PYTHON_V4]
# The runtime's kill follows the close within milliseconds.
KILL_SECONDS = 1.5


def sleepers(lab, clients):
    runs = [client.exec(lab, "box", "echo $$; exec sleep 777") for client in clients]
    return {str(client): run.expect(b"\n") for client, run in zip(clients, runs, strict=True)}


def survivors(wire, runs):
    """The names of the clients whose command still runs."""
    time.sleep(KILL_SECONDS)
    rows = wire.stock.kubectl("exec", "box", "--", "ps", "-o", "pid,args").stdout.splitlines()
    sleeping = {int(row.split()[0]) for row in rows if row.endswith("sleep 777")}
    return {name for name, run in runs.items() if int(run.out) in sleeping}


@pytest.mark.parametrize(
    ("reason", "flags"),
    [("idle_timeout", ["--idle-timeout=3s"]), ("shutdown", ["--drain-timeout=1s"]), ("killed", [])],
    ids=["idle", "drain", "kill"],
)
def test_our_own_cuts_spare_the_command(wire, report, reason, flags):
    hangup = wire.serve(*flags)
    runs = sleepers(wire.ours, CLIENTS)
    if reason == "shutdown":
        hangup.signal("TERM")
    elif reason == "killed":
        command(wire.stock, "kill", "--pod=box", f"--admin-socket={hangup.admin_socket}")
    for run in runs.values():
        assert run.finish(30) == 255 and b"hangup: " in run.err, run

    lines = closes(hangup, len(runs))
    alive = survivors(wire, runs)
    report(f"wire: after a cut for {reason}, the command still runs for {sorted(alive)}")
    assert alive == set(runs), lines
    for line in lines:
        assert (line["reason"], line["process_may_be_running"], line["goodbye_sent"]) == (reason, True, True)
    assert sum(line["translated"] for line in lines) == 1


@pytest.mark.parametrize(
    ("client", "spared"), [(WEBSOCKET, True), (SPDY, False), (PYTHON_V4, False)], ids=str
)
def test_a_killed_client_does_to_its_command_what_it_does_on_stock(wire, report, client, spared):
    hangup = wire.serve()
    paths = {"hangup": wire.ours, "stock": wire.stock}
    runs = {name: sleepers(lab, [client])[str(client)] for name, lab in paths.items()}
    for run in runs.values():
        run.process.kill()

    [line] = closes(hangup, 1)
    alive = survivors(wire, runs)
    report(f"wire: after {client} is killed, the command still runs on {sorted(alive) or 'neither path'}")
    assert alive == (set(paths) if spared else set()), line
    assert line["goodbye_sent"] == spared and (line["process_may_be_running"] or not spared), line
