"""Input costs no session its exit code, and costs hangup no more when many sessions are open."""

import resource
import subprocess
from collections import Counter
from contextlib import ExitStack

from support import concurrently, eventually
from support.runs import MB
from support.takeover import outcomes

INPUT = bytes(32 * 1024)
READ_A_LITTLE = "dd of=/dev/null bs=4k count=4"


def cpu_ticks(hangup):
    fields = (hangup.lab.proc(hangup.name) / "stat").read_text().rpartition(")")[2].split()
    user, system = fields[11:13]
    return int(user) + int(system)


def test_a_command_that_leaves_its_input_unread_gives_its_own_exit_code(cluster, scale, report):
    """The runtime then resets the connection, with the status still unread in hangup's socket.

    At other times containerd stays blocked on the command's stdin and sends no status, with or without
    hangup. Those runs have no exit code to judge, so --full counts them beside a stock node's.
    """
    pod, data = cluster.pod(), bytes(8 * MB)
    scripts = {0: f"exec {READ_A_LITTLE}", 3: f"{READ_A_LITTLE}; exit 3"}
    cases = [(route, code) for route in cluster.kubectls for code in scripts] * scale(2, 20)

    def outcome(case):
        route, code = case
        run = route.exec(pod, scripts[code], subprocess.PIPE).feed(data)
        eventually(lambda: b"records out" in run.err or not run.alive, what="the end of dd")
        try:
            return route.name, "right" if run.process.wait(scale(3, 6)) == code else f"{run} for {code}"
        except subprocess.TimeoutExpired:
            run.process.kill()
            return route.name, "hangs"

    stock = Counter(concurrently(outcome, cases * scale(0, 1), at_once=12))
    cluster.serve()
    ours = Counter(concurrently(outcome, cases, at_once=12))
    report(f"takeover: exit codes with 8 MB unread: {sorted(ours.items())}; stock {sorted(stock.items())}")
    assert {ending for _, ending in ours} - {"hangs"} == {"right"}


def test_the_cost_of_opening_sessions_with_input_grows_in_step_with_their_number(cluster, scale, report):
    """They attach to one pod, so that the runtime starts no process for them."""
    third, pod = scale(60, 500), cluster.pod("wc -c")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    hangup = cluster.serve()

    def open_session(_):
        session = cluster.session(f"/attach/default/{pod}/main?input=1&output=1")
        session.send(INPUT)
        return session

    def inputs_carried():
        return hangup.metrics()("hangup_session_bytes_total") // len(INPUT)

    ticks = []
    with ExitStack() as streams:
        for thirds in (1, 2, 3):
            before = cpu_ticks(hangup)
            for session in concurrently(open_session, range(third), at_once=4):
                streams.enter_context(session.stream)
            eventually(inputs_carried, lambda now, goal=thirds * third: now >= goal, within=300)
            ticks.append(cpu_ticks(hangup) - before)
        ratio = ticks[2] / ticks[0]
        report(
            f"takeover: hangup's CPU ticks for each {third} sessions are {ticks}; last to first {ratio:.2f}"
        )
        # A cost that grows with the square of the sessions gives 5.
        assert ratio < 2
        assert outcomes(hangup) == {"taken_over": 3 * third}
