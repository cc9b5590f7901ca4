"""Generated sessions come out no worse through hangup than on a stock path."""

import time
from collections import Counter

from parity import generate
from parity.cases import DEFAULT, SHORT
from parity.stage import Stage, routes
from parity.suite import Suite


def test_generated_sessions(new_lab, serve, scale, report, pytestconfig):
    option = pytestconfig.getoption
    seed, deadlines = option("--parity-seed"), DEFAULT if option("--full") else SHORT
    if option("--parity-case"):
        cases = {number: generate.case(seed, number, deadlines) for number in option("--parity-case")}
    else:
        cases = generate.cases(seed, option("--parity-sessions") or scale(100, 2000), deadlines)
    lab = new_lab(LAB_SECOND_APISERVER="1")
    hangup = serve(lab, *deadlines.flags(), redirect=False)

    began = time.monotonic()
    with Stage(lab) as stage:
        findings = Suite(stage, *routes(lab, hangup)).run(cases)
    took = time.monotonic() - began

    def describe(number):
        words = [
            f"LAB_K8S={lab.version} tests/cluster/run --containerd {lab.containerd}",
            *(["--websocket-to-node"] if lab.websocket_to_node else []),
            *(flag for flag in ("--full", "--without-net-admin") if option(flag)),
            f"test_parity.py --parity-seed {seed} --parity-case {number}",
        ]
        return f"seed {seed}, case {number}: {findings[number]}\n    again: {' '.join(words)}"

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
    played = sum(cases[number].copies * (1 + len(finding.replays)) for number, finding in findings.items())
    assert 0.9 * played <= hangup.opened() <= played
