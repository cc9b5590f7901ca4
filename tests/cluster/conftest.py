"""Fixtures and options of the cluster tests."""

import itertools
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pytest

pytest.register_assert_rewrite("support")

from support import Hangup, Lab, takeover  # noqa: E402
from support.chart import link_statically  # noqa: E402
from support.hangup import BINARY  # noqa: E402
from support.lab import Word  # noqa: E402
from support.wire import SETTINGS, Wire  # noqa: E402

FIGURES = pytest.StashKey[list[str]]()

_pods = itertools.count(1)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--full", action="store_true", help="full counts and sizes, and the slow tests")
    parser.addoption("--without-net-admin", action="store_true", help="start hangup without CAP_NET_ADMIN")
    parser.addoption(
        "--parity-seed", type=int, default=1, help="what the parity suite's cases are drawn from"
    )
    parser.addoption("--parity-sessions", type=int, help="calm ones to play: 80, or 2,000 with --full")
    parser.addoption("--parity-case", type=int, action="append", help="play only this case; may be repeated")


def pytest_configure(config: pytest.Config) -> None:
    if os.geteuid() != 0:
        raise pytest.UsageError("the cluster tests need root")
    config.stash[FIGURES] = []


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("full") and not item.config.getoption("--full"):
        pytest.skip("runs only with --full")


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if config.stash[FIGURES]:
        terminalreporter.section("measured")
        for line in config.stash[FIGURES]:
            terminalreporter.line(line)


@pytest.fixture(scope="session")
def scale(pytestconfig: pytest.Config) -> Callable[[int, int], int]:
    """`scale(3, 50)` is 3 by default and 50 with --full."""
    return lambda default, full: full if pytestconfig.getoption("--full") else default


@pytest.fixture(scope="session")
def report(pytestconfig: pytest.Config) -> Callable[[str], None]:
    """Adds a line to the figures printed at the end of the run."""
    return pytestconfig.stash[FIGURES].append


@pytest.fixture(scope="session")
def hangup_bin() -> str:
    return str(BINARY)


@pytest.fixture(scope="session")
def static_binary(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Path]:
    folder = tmp_path_factory.mktemp("static")
    yield link_statically(folder)
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def shared_lab() -> Iterator[Lab]:
    with Lab() as lab:
        yield lab


@pytest.fixture(scope="session")
def kubeadm_lab() -> Iterator[Lab]:
    """A stock kubeadm worker, for the test_trust_ files. Each test leaves it stock."""
    with Lab(LAB_KUBEADM="1") as lab:
        yield lab


@pytest.fixture(scope="module")
def own_lab() -> Iterator[Lab]:
    """A cluster for one file. Return it from a `shared_lab` fixture there, and `lab` hands it out."""
    with Lab() as lab:
        yield lab


@pytest.fixture
def lab(shared_lab: Lab) -> Iterator[Lab]:
    """The cluster that most tests share. A test that stops one of its services starts it again."""
    shared_lab.redirect(None)
    yield shared_lab
    shared_lab.end_children()
    shared_lab.drop_connections()


@pytest.fixture
def pod(lab: Lab) -> Iterator[str]:
    """A pod for this test alone. Deleting it ends the processes and the leaks that the test left."""
    name = f"pod-{next(_pods)}"
    lab.pod(name)
    yield name
    lab.kubectl("delete", "pod", name, "--wait=false", "--ignore-not-found")


@pytest.fixture
def new_lab() -> Iterator[Callable[..., Lab]]:
    """`new_lab(LAB_KUBELET_ADDRESS="127.0.0.1")` is a cluster for this test alone."""
    labs: list[Lab] = []

    def start(**settings: str) -> Lab:
        labs.append(lab := Lab(**settings))
        lab.up()
        return lab

    yield start
    for lab in labs:
        lab.down()


@pytest.fixture
def serve(new_lab: object, pytestconfig: pytest.Config) -> Iterator[Callable[..., Hangup]]:
    """`serve(lab, "--idle-timeout=3s")` starts hangup and sends the kubelet's new connections to it.

    `net_admin=False` takes CAP_NET_ADMIN away. True says that the test needs it, as --redirect does, so a
    run with --without-net-admin skips that test.

    It depends on `new_lab` so as to end before those labs do.
    """
    started: list[Hangup] = []

    def start(
        lab: Lab,
        *flags: Word,
        redirect: bool = True,
        port: int | None = None,
        env: Mapping[str, str] | None = None,
        net_admin: bool | None = None,
        binary: Path = BINARY,
    ) -> Hangup:
        allowed = not pytestconfig.getoption("--without-net-admin")
        if not allowed and (net_admin or "--redirect" in flags):
            pytest.skip("needs NET_ADMIN")
        net_admin = allowed if net_admin is None else net_admin
        started.append(hangup := Hangup(lab, *flags, port=port, env=env, net_admin=net_admin, binary=binary))
        hangup.wait_until_ready()
        if redirect:
            lab.redirect(hangup.port)
        return hangup

    yield start
    for hangup in started:
        hangup.kill()
        print(f"--- the end of {hangup.name}'s log\n{hangup.log()[-6000:]}")
    assert not [hangup.name for hangup in started if "panicked" in hangup.log()]


@pytest.fixture(scope="session")
def wire_lab() -> Iterator[Lab]:
    """The cluster of the test_wire_ files. Its runtime and gates ignore the options of `run`."""
    lab = Lab(**SETTINGS)
    if lab.minor < 31:
        pytest.skip("WebSocket v5 and the port-forward tunnel need Kubernetes 1.31")
    with lab:
        yield lab


@pytest.fixture
def wire(wire_lab: Lab, serve: Callable[..., Hangup]) -> Iterator[Wire]:
    wire = Wire(wire_lab, serve)
    yield wire
    wire.close()


@pytest.fixture(scope="session")
def takeover_lab() -> Iterator[Lab]:
    """The cluster of the test_takeover_ files."""
    with takeover.new_lab() as lab:
        yield lab


@pytest.fixture
def cluster(takeover_lab: Lab, serve: Callable[..., Hangup]) -> Iterator[takeover.Cluster]:
    cluster = takeover.Cluster(takeover_lab, serve)
    yield cluster
    cluster.close()
