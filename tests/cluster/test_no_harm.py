"""Work that a proxy's own cures can break. Each kind runs on a stock path and through hangup at once.

With --full hangup has its default deadlines, and the pauses last up to 320 s. Without it both are scaled
down. The sessions of WORK all start together, and the tests of departed clients run while those wait.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import takewhile

import pytest

from parity.cases import DEFAULT, HELD_STATUS_SECONDS, SHORT, Case, Transfer, single
from parity.ends import start_kubectl
from parity.judge import Pair
from parity.play import Limit, play
from parity.stage import Stage, noise, routes
from support import Hangup, Lab, LeakMeter, concurrently, eventually
from support.runs import MB, Run

# For the scheduling of two sessions that run side by side on a busy machine.
NOISE_SECONDS = 2


def work(deadlines):
    full = deadlines == DEFAULT
    past_probe, past_blind = (75, 320) if full else (deadlines.dead_peer + 3, deadlines.blind_stall + 4)
    uploads = [3 * MB, 4 * MB, 5 * MB, 6 * MB]
    late = [Transfer(size, command_pause=past_blind) for size in uploads[::3]]
    late += [Transfer(size, command_pause=past_blind, trickles=True) for size in uploads[::3]]
    second = Transfer(100 * MB if full else 20 * MB, 1, starts_after=3)
    forwarders = ["forward-spdy", "forward-websocket"]
    return {
        "left": [
            single("apiserver-v4", Transfer(size, command_pause=past_probe, leaves="goodbye"))
            for size in uploads * (4 if full else 2)
        ],
        "forward": [
            Case(client, (Transfer(size, order="deaf"), second))
            for size, client in zip(range(4_400_000, 6 * MB, 200_000), forwarders * 4, strict=True)
        ],
        "late": [single("kubectl-websocket", transfer) for transfer in late],
        "late from Go": [single("direct-go", transfer) for transfer in late],
        "paused": [
            single("kubectl-websocket", Transfer(download=size * MB, reader_pause=30 if full else 8))
            for size in (2, 4, 6, 8, 12, 40)
        ],
    }


@pytest.fixture(scope="module")
def lab():
    with Lab(LAB_SECOND_APISERVER="1") as lab:
        yield lab


@pytest.fixture(scope="module")
def deadlines(pytestconfig):
    return DEFAULT if pytestconfig.getoption("--full") else SHORT


@pytest.fixture(scope="module")
def started(lab, deadlines, request):
    """Starts the work of every selected test, and gives its futures by name."""
    marks = [item.get_closest_marker("work") for item in request.session.items]
    wanted = {mark.args[0] for mark in marks if mark}
    cases = {name: its for name, its in work(deadlines).items() if name in wanted}
    net_admin = not request.config.getoption("--without-net-admin")
    hangup = Hangup(lab, *deadlines.flags(), net_admin=net_admin)
    hangup.wait_until_ready()
    limits, futures = [], {name: [] for name in cases}
    with Stage(lab) as stage, ThreadPoolExecutor(200) as pool:
        both = routes(lab, hangup)
        try:
            for name, its in cases.items():
                for case in its:
                    limits += [Limit(case, spare=70 if name == "paused" else 20) for _ in both]
                    plays = [
                        pool.submit(play, stage, r, case, limit)
                        for r, limit in zip(both, limits[-2:], strict=True)
                    ]
                    futures[name].append((case, *plays))
                    time.sleep(0.2)
            # Later tests steer the route elsewhere and count new fds, so all of these must be under way.
            ours = [future for its in futures.values() for _, _, future in its]

            def under_way():
                return hangup.opened() + sum(future.done() and bool(future.result().wrong) for future in ours)

            eventually(
                under_way, lambda count: count >= len(ours), what="the sessions to open through hangup"
            )
            yield futures
        finally:
            for limit in limits:
                limit.shorten(0)
    hangup.kill()
    assert "panicked" not in hangup.log()


@pytest.fixture
def pairs(started, request, report):
    """Waits for the work that the test's mark names."""
    futures = started[request.node.get_closest_marker("work").args[0]]
    pairs = [Pair(case, stock.result(), hangup.result()) for case, stock, hangup in futures]
    report(f"{request.node.name}: {tally(pairs)}")
    print(*(f"{pair.case}\n    {pair}" for pair in pairs), sep="\n")
    return pairs


@pytest.fixture
def stage(lab):
    with Stage(lab) as stage:
        yield stage


@pytest.fixture(params=[True, False], ids=["takeover", "pacer"])
def start(request, lab, serve):
    """Starts hangup with NET_ADMIN, or without so that it paces, and gives it with the two routes."""

    def start(*flags):
        hangup = serve(lab, *flags, redirect=False, net_admin=request.param)
        assert hangup.has_net_admin() == request.param
        return hangup, *routes(lab, hangup)

    return start


@pytest.fixture
def unpaced(pytestconfig):
    if pytestconfig.getoption("--without-net-admin"):
        pytest.skip("without NET_ADMIN hangup paces input, which is known to harm this work")


@pytest.fixture
def kubectl_exec(stage):
    """Starts `kubectl exec` on a route, to be killed when the test ends."""
    with ExitStack() as cleanup:

        def start(route, protocol, script, stdin=None, **reading):
            arguments = ["exec", *(["-i"] if stdin else []), stage.pod, "--", "sh", "-c", script]
            with open(stdin or "/dev/null", "rb") as source:
                process = start_kubectl(stage, route, f"kubectl-{protocol}", *arguments, stdin=source)
            run = Run(process, **reading)
            cleanup.callback(run.reading.set)
            cleanup.callback(process.kill)
            return run

        yield start


def tally(pairs):
    stock, hangup = (sum(not getattr(pair, route).wrong for pair in pairs) for route in ("stock", "hangup"))
    return f"of {len(pairs)}, stock gets {stock} right and hangup {hangup}"


def assert_no_worse(pairs):
    assert not all(pair.stock.wrong for pair in pairs), "stock got none right, so this test shows nothing"
    worse = [f"{pair.case}\n    {pair}" for pair in pairs if pair.suspect]
    assert not worse, "\n".join(worse)


@pytest.mark.work("left")
def test_an_upload_arrives_after_its_client_has_left(pairs):
    assert_no_worse(pairs)


@pytest.mark.work("forward")
def test_a_port_forward_works_beside_a_connection_that_is_never_read(unpaced, pairs):
    """Stock freezes too at a size that the kernel's buffers decide. The one below can go either way."""
    fitting = list(takewhile(lambda pair: not pair.stock.wrong, pairs))
    assert_no_worse(fitting[:-1])


@pytest.mark.work("paused")
def test_a_reader_that_paused_waits_at_most_15_s_for_its_status(pairs, report):
    added = [round(pair.hangup.seconds - pair.stock.seconds, 1) for pair in pairs]
    report(f"after a reader's pause, hangup adds {added} s")
    assert max(added) <= HELD_STATUS_SECONDS + NOISE_SECONDS
    # A translator can lose output that fits into its buffers, on either route. The last download cannot fit.
    assert not pairs[-1].hangup.wrong
    assert not any(pair.hangup.corrupt for pair in pairs)


def test_an_upload_that_fits_a_stock_nodes_buffers_does_not_starve_kubectl_of_pongs(
    unpaced, lab, stage, serve, deadlines, report, request
):
    """A ping waits behind the upload, so this runs apart from WORK, whose start would delay it."""
    # kubectl's 61 s cannot be scaled down, so the short run has a client that gives up sooner.
    cases = [
        single("kubectl-websocket", Transfer(size * MB, command_pause=75))
        if deadlines == DEFAULT
        else single("apiserver-v5", Transfer(size * MB, command_pause=20, patience=15))
        for size in (6, 9, 12)
    ]
    both = routes(lab, serve(lab, redirect=False))
    pairs = concurrently(
        lambda case: Pair(case, *concurrently(lambda route: play(stage, route, case, Limit(case)), both)),
        cases,
    )
    report(f"{request.node.name}: {tally(pairs)}")
    assert_no_worse(pairs)


def test_paused_sessions_keep_no_exec_out(start, kubectl_exec, scale, report, request):
    count = scale(6, 30)
    hangup, *both = start(*scale([f"--max-buffered-bytes={2 << 20}"], []))
    script = "dd if=/dev/zero bs=1M count=60"
    paused = [kubectl_exec(route, "spdy", script, "/dev/zero", paused=True) for route in both * count]
    concurrently(Run.wait_until_input_stalls, paused)
    buffered = hangup.metrics()("hangup_buffered_bytes")
    report(f"{request.node.name}: {count} sessions hold {buffered / (1 << 20):.0f} MiB")

    for _ in range(scale(2, 4)):
        for run in [
            kubectl_exec(route, protocol, "echo hi") for route in both for protocol in ("spdy", "websocket")
        ]:
            assert (run.finish(30), run.out) == (0, b"hi\n"), run
        time.sleep(0.5)
    assert all(run.alive for run in paused), paused
    assert not hangup.metrics()("hangup_refusals_total")


def test_live_uploads_arrive_whole_beside_killed_ones(
    lab, stage, start, kubectl_exec, scale, report, request
):
    blind, pause = scale(6, 10), scale(24, 45)
    # Less than hangup reads on in its first look. A client that filled that would wait a minute for the next.
    upload = stage.folder / "flood"
    upload.write_bytes(bytes(30 * MB))
    hangup, stock, guarded = start(f"--blind-stall-timeout={blind}s")

    def flood(route, kubelet_fds):
        meter = LeakMeter(lab)
        runs = [kubectl_exec(route, "websocket", "exec sleep 900", upload) for _ in range(3)]
        meter.wait_for(kubelet_fds)
        sockets = meter.sockets()
        concurrently(lambda run: (run.wait_until_input_stalls(), run.process.kill()), runs)
        return lambda: len(sockets & meter.sockets())

    def cut():
        metrics = hangup.metrics()
        closed = "hangup_sessions_closed_total"
        return metrics(closed) - metrics(closed, reason="completed")

    stock_fds = flood(stock, 6)
    live = [single("kubectl-websocket", Transfer(size * MB, command_pause=pause)) for size in (3, 6, 20)]
    with ThreadPoolExecutor(6) as pool:
        live_meter, began = LeakMeter(lab), time.monotonic()
        plays = [
            [pool.submit(play, stage, route, case, Limit(case)) for route in (stock, guarded)]
            for case in live
        ]
        eventually(hangup.opened, lambda count: count == 3)
        live_meter.wait_for(6 + hangup.kubelet_fds(3))
        fds = flood(guarded, hangup.kubelet_fds(3))
        killed = time.monotonic()
        # The live sessions must not have to end before the dead ones are freed.
        while (fds() or cut() < 3) and time.monotonic() - began < pause:
            time.sleep(0.2)
        waited, stranded, freed = time.monotonic() - killed, fds(), cut()
    pairs = [Pair(case, *(one.result() for one in two)) for case, two in zip(live, plays, strict=True)]
    whole = sum(not pair.hangup.wrong for pair in pairs)
    report(
        f"{request.node.name}: {whole} of 3 whole; {waited:.0f} s after 3 kills, "
        f"{stranded} fds are stranded with hangup and {stock_fds()} on stock"
    )
    assert not any(pair.stock.wrong or pair.hangup.wrong for pair in pairs), "\n".join(map(str, pairs))
    assert (stranded, freed) == (0, 3)
    assert stock_fds() == 6, "a stock session did not leak, so this test shows nothing"


def test_among_identical_blocked_uploads_exactly_the_killed_half_is_freed(
    lab, stage, start, kubectl_exec, scale, report, request
):
    count, blind, size = scale(12, 100), scale(6, 10), 20 * MB
    upload = stage.folder / "upload"
    upload.write_bytes(noise()[:size])
    # Behind a translator only reading on tells the halves apart, and a live upload then stays in memory.
    budget = max(256 << 20, count // 2 * size)
    hangup, _, route = start(f"--blind-stall-timeout={blind}s", f"--max-buffered-bytes={budget}")
    meter = LeakMeter(lab)
    script = "echo ready; until [ -e /work/go ]; do sleep 1; done; cmp - /work/upload && echo whole"

    # WebSocket last, because a blocked kubectl gives that up after 61 s, with or without hangup.
    protocols = ["spdy"] * (count // 2) + ["websocket"] * (count // 2)
    runs = concurrently(
        lambda it: kubectl_exec(route, it, script, upload).expect(b"ready"), protocols, at_once=4
    )
    concurrently(Run.wait_until_input_stalls, runs, at_once=count)
    before = meter.count()
    killed, spared = runs[::2], runs[1::2]
    for run in killed:
        run.process.kill()
    killed_at = time.monotonic()

    def held():
        return hangup.still_open(), meter.count()

    wanted = len(spared), hangup.kubelet_fds(len(spared))
    while held() != wanted and time.monotonic() - killed_at < 2 * blind + 15:
        time.sleep(0.2)
    waited = time.monotonic() - killed_at
    time.sleep(NOISE_SECONDS)  # for any that is freed wrongly
    sessions, left = held()
    (stage.folder / "go").touch()

    broken = [run for run in spared if (run.finish(), run.out) != (0, b"ready\nwhole\n")]
    report(
        f"{request.node.name}: {waited:.0f} s after {len(killed)} of {count} were killed, "
        f"{sessions:.0f} sessions and {left} of {before} kubelet fds are left, "
        f"and {len(spared) - len(broken)} other uploads are whole"
    )
    assert not broken
    assert (before, (sessions, left)) == (hangup.kubelet_fds(count), wanted)
    meter.wait_for(0)


@pytest.mark.work("late")
def test_a_live_upload_outlasts_the_blind_stall_timeout(pairs):
    assert_no_worse(pairs)


@pytest.mark.work("late from Go")
def test_so_does_one_from_a_go_program_that_dials_the_kubelet(pairs):
    assert_no_worse(pairs)
