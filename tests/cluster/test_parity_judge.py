"""The parity suite's own decisions, on made-up outcomes. These need no lab."""

import pytest

from parity import generate
from parity.cases import DEFAULT, SHORT, Transfer, single
from parity.judge import Pair, judge, judge_together
from parity.play import Outcome

STEADY = single("kubectl-spdy", Transfer(upload=1000))
RACY = single("kubectl-spdy", Transfer(download=1_000_000))
OUTCOMES = {
    ".": Outcome("", 1),
    "x": Outcome("short", 1),
    "slow": Outcome("", 12),
    "corrupt": Outcome("corrupt", 1, corrupt=True),
}


@pytest.mark.parametrize(
    ("case", "stock", "hangup", "verdict", "replays"),
    [
        (STEADY, ".", ".", "fine", 0),
        (STEADY, "x", ".", "fine", 0),
        (STEADY, "x", "x", "stock fails too", 0),
        (STEADY, "x", ["corrupt"], "fault", 0),
        (STEADY, "......", "x.....", "not repeated", 5),
        (STEADY, "......", "x..x..", "fault", 5),
        (STEADY, "......", ["slow"] * 6, "fault", 5),
        (RACY, "......", "xxxx.x", "fault", 5),
        (RACY, "..x.x.", "x.x..x", "stock fails too", 5),
        (RACY, "." * 11, "xxx...xx.x.", "fault", 10),
        (RACY, "." * 16, "xx" + "." * 14, "not repeated", 15),
    ],
)
def test_what_counts_as_a_fault(case, stock, hangup, verdict, replays):
    pairs = iter(
        [Pair(case, OUTCOMES[one], OUTCOMES[other]) for one, other in zip(stock, hangup, strict=True)]
    )
    finding = judge(next(pairs), lambda count: [next(pairs) for _ in range(count)])
    assert (finding.verdict, len(finding.replays)) == (verdict, replays)


def test_suspects_share_their_replays():
    firsts = [Pair(RACY, OUTCOMES["."], OUTCOMES[hangup]) for hangup in "x.x"]
    rounds = []

    def replay(places):
        rounds.append(sorted(places))
        return [firsts[0 if place == 0 else 1] for place in places]

    assert [it.verdict for it in judge_together(firsts, replay)] == ["fault", "fine", "not repeated"]
    assert rounds == [[0] * 5 + [2] * 5]


def test_an_episode_depends_only_on_its_seed():
    for upset in generate.UPSET_SECONDS:
        first, again, other = (generate.episode(seed, upset, DEFAULT) for seed in (7, 7, 8))
        assert first == again != other


def test_the_short_run_has_every_kind_of_session():
    cases = generate.cases(1, generate.SHORT_RUN_SESSIONS, SHORT).values()
    assert {"logs", *generate.PYTHON_CLIENTS} <= {case.client for case in cases}
    for kind in ("terminal", "attaches", "first_read_after"):
        assert any(getattr(case.transfers[0], kind) for case in cases), kind


def test_a_case_can_be_drawn_again_alone():
    cases = generate.cases(7, 100, SHORT)
    assert cases == {number: generate.case(7, number, SHORT) for number in cases}
    assert cases != generate.cases(8, 100, SHORT)


def test_a_full_run_covers_every_client_and_both_sides_of_each_deadline():
    cases = generate.cases(1, 2000, DEFAULT).values()
    transfers = [transfer for case in cases for transfer in case.transfers]
    assert {case.client for case in cases} == {
        *generate.EXEC_CLIENTS,
        *generate.FORWARD_CLIENTS,
        *generate.PYTHON_CLIENTS,
        "logs",
    }
    assert len({(transfer.terminal, transfer.attaches) for transfer in transfers}) == 4
    assert {transfer.leaves for transfer in transfers} == {"stays", "goodbye", "drop", "killed"}
    for size in ("upload", "download"):
        assert {0, generate.LARGEST} <= {getattr(transfer, size) for transfer in transfers}
    for who in ("command_pause", "reader_pause", "first_read_after"):
        pauses = [getattr(transfer, who) for transfer in transfers]
        for deadline in (DEFAULT.half_close, DEFAULT.dead_peer, DEFAULT.blind_stall):
            assert any(deadline - 21 < pause < deadline for pause in pauses), (who, deadline)
            assert any(deadline < pause < deadline + 21 for pause in pauses), (who, deadline)
