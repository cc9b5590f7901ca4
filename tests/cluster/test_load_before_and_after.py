"""`hangup load faults` before and after an install, on each path that kubectl can take."""

import json
import re

import pytest

from support.load import Load

GATES = "--feature-gates=TranslateStreamCloseWebsocketRequests=false"


@pytest.fixture
def translating_lab(lab):
    if lab.minor < 31 or lab.websocket_to_node:
        pytest.skip("needs an apiserver that translates WebSocket")
    return lab


def scenario(result, name):
    return next(outcome for outcome in result.run["scenarios"] if outcome["name"] == name)


@pytest.mark.full
def test_the_page_shows_what_an_install_cures_and_what_it_leaves(
    translating_lab, serve, hangup_bin, tmp_path, report
):
    lab = translating_lab
    load = Load(lab, hangup_bin, tmp_path)
    before = load("faults")
    serve(lab, net_admin=True)
    lab.drop_connections()
    after = load("faults")
    saved = [tmp_path / "before.json", tmp_path / "after.json"]
    for path, result in zip(saved, (before, after), strict=True):
        path.write_text(json.dumps(result.run))
        short = [scenario(result, name)["damaged"] for name in ("slow-download", "slower-download")]
        report(f"load faults, {path.stem}: {result.seconds:.0f} s; {result.standings}; short of 10: {short}")
        assert scenario(result, "slow-download")["protocol"] == "websocket"
        assert result.run["kubectl_path"] == "translated"

    assert before.standings[:2] == ["BROKEN", "BROKEN"]
    assert after.standings == ["kept", "partly kept", "not tried", "configured"]
    for name in ("blocked-stdin", "blocked-forward", "silent-upgrade"):
        assert (before.verdicts[name], after.verdicts[name]) == ("leak", "ok")
    assert after.code == int(after.verdicts["slower-download"] == "lost_output")

    page = lab.control(hangup_bin, "load", "report", *saved, "--html=-").stdout
    release = lab.control(hangup_bin, "--version").stdout.strip()
    assert re.search(rf"Kubernetes v{lab.version}\S*, containerd v?{lab.containerd}\S+, {release}\.", page)
    assert "hangup is set to close an idle shell after 4h" in page
    assert GATES in page
    assert "inconclusive" not in page


@pytest.mark.full
def test_the_feature_gates_that_it_advises_cure_the_rest(new_lab, serve, hangup_bin, tmp_path):
    lab = new_lab(LAB_WEBSOCKET_TO_NODE="1", LAB_K8S="1.34.3")
    load = Load(lab, hangup_bin, tmp_path)
    before = load("blocked-stdin", "--sessions=5", "--settle=1s")
    # A stock node refuses WebSocket v5, and kubectl then falls back.
    assert (before.run["kubectl_path"], scenario(before, "blocked-stdin")["protocol"]) == ("spdy", "spdy")
    assert before.standings[0] == "BROKEN"

    serve(lab, net_admin=True)
    lab.drop_connections()
    after = load("blocked-forward", "silent-upgrade", "slow-download", "slower-download")
    assert (after.code, after.run["kubectl_path"], after.standings[:2]) == (0, "websocket", ["kept", "kept"])
    assert GATES not in after.text


@pytest.mark.full
def test_nothing_is_kept_on_a_path_that_kubectl_does_not_take(translating_lab, serve, hangup_bin, tmp_path):
    serve(translating_lab, net_admin=True)
    load = Load(translating_lab, hangup_bin, tmp_path)
    for flags, standing in [(["--protocol=spdy"], "partly kept"), ([], "kept")]:
        result = load("blocked-stdin", "--sessions=5", *flags)
        assert (result.code, result.standings[0]) == (0, standing)
