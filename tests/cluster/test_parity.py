"""Generated sessions come out no worse through hangup than on a stock path."""

import time
from collections import Counter

import pytest

from parity import generate
from parity.cases import DEFAULT, SHORT
from parity.stage import Stage, routes
from parity.suite import Suite
from parity.world import World
from support import Lab


@pytest.fixture(scope="module")
def stage():
    with Lab(LAB_SECOND_APISERVER="1") as lab, Stage(lab) as stage:
        yield stage


@pytest.fixture
def deadlines(pytestconfig):
    return DEFAULT if pytestconfig.getoption("--full") else SHORT


@pytest.fixture
def again(stage, pytestconfig):
    """The command that draws the same again. A selection goes at its end."""
    lab, option = stage.lab, pytestconfig.getoption
    words = [
        f"LAB_K8S={lab.version} tests/cluster/run --containerd {lab.containerd}",
        *(["--websocket-to-node"] if lab.websocket_to_node else []),
        *(flag for flag in ("--full", "--without-net-admin") if option(flag)),
        f"test_parity.py --parity-seed {option('--parity-seed')}",
    ]
    return " ".join(words)


def test_generated_sessions(stage, deadlines, again, serve, scale, report, pytestconfig):
    option = pytestconfig.getoption
    seed = option("--parity-seed")
    if option("--parity-case"):
        cases = {number: generate.case(seed, number, deadlines) for number in option("--parity-case")}
    else:
        count = option("--parity-sessions") or scale(generate.SHORT_RUN_SESSIONS, 2000)
        cases = generate.cases(seed, count, deadlines)
    hangup = serve(stage.lab, *deadlines.flags(), redirect=False)

    began = time.monotonic()
    findings = Suite(stage, *routes(stage.lab, hangup)).run(cases)
    took = time.monotonic() - began

    def describe(number):
        return f"seed {seed}, case {number}: {findings[number]}\n    again: {again} --parity-case {number}"

    sessions = sum(case.copies for case in cases.values())
    verdicts = Counter(finding.verdict for finding in findings.values())
    stock_wrong = sum(bool(finding.first.stock.wrong) for finding in findings.values())
    replays = [len(finding.replays) for finding in findings.values() if finding.replays]
    report(
        f"parity, seed {seed}: {sessions} sessions in {len(cases)} cases and {took:.0f} s, "
        f"{dict(verdicts)}; stock got {stock_wrong} wrong; {sum(replays)} replays of {len(replays)} cases"
    )
    for number, finding in findings.items():
        if finding.first.stock.wrong or finding.first.hangup_failed:
            print(f"{finding.verdict}: case {number}: {finding}")
        if finding.replays and finding.verdict != "fault":
            report(f"parity, not counted ({finding.verdict}): {describe(number)}")

    faults = [describe(number) for number, finding in findings.items() if finding.verdict == "fault"]
    assert not faults, f"{len(faults)} cases are worse through hangup:\n" + "\n".join(faults)
    assert stock_wrong <= len(cases) / 4, "stock fails so often that this run shows little"
    # Both routes lead where they should: hangup saw its own sessions, and none of stock's.
    upgrades = [finding for finding in findings.values() if finding.first.case.client != "logs"]
    played = sum(finding.first.case.copies * (1 + len(finding.replays)) for finding in upgrades)
    assert 0.9 * played <= hangup.opened() <= played


@pytest.mark.parametrize("upset", generate.UPSET_SECONDS)
def test_upset_world(upset, stage, deadlines, again, serve, report, pytestconfig):
    if pytestconfig.getoption("--parity-case"):
        pytest.skip("--parity-case names a calm case")
    episode = generate.episode(pytestconfig.getoption("--parity-seed"), upset, deadlines)
    client_cas = World.client_cas(stage)
    hangup = serve(stage.lab, *deadlines.flags(), f"--client-ca={client_cas}", redirect=False)
    both = routes(stage.lab, hangup)

    began = time.monotonic()
    findings = Suite(stage, *both).endure(World(stage, hangup, both, client_cas), episode)
    verdicts = Counter(finding.verdict for finding in findings)
    stock_wrong = sum(bool(finding.first.stock.wrong) for finding in findings)
    report(
        f"parity, {episode}: {len(findings)} sessions in {time.monotonic() - began:.0f} s, "
        f"{dict(verdicts)}; stock got {stock_wrong} wrong"
    )
    for finding in findings:
        print(f"{finding.verdict}: {finding}")
        if finding.replays and finding.verdict != "fault":
            report(f"parity, not counted ({finding.verdict}): {finding}")

    faults = "\n".join(str(finding) for finding in findings if finding.verdict == "fault")
    assert not faults, f"worse through hangup under {episode}:\n{faults}\nagain: {again} -k {upset}"
    assert stock_wrong < len(findings), "stock got none right, so this shows nothing"
