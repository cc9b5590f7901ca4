"""The history on a disk that fills up."""

import json

import pytest

from support import eventually
from support.ops import Shell, command, exec_works


@pytest.fixture
def disk(lab):
    (disk := lab.dir / "small-disk").mkdir()
    lab.node("mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", disk)
    yield disk
    lab.node("umount", "--lazy", disk)


def test_a_full_disk_costs_no_session_and_no_other_line(lab, disk, serve):
    hangup = serve(lab, f"--history-dir={disk}/history")
    lab.drop_connections()

    def causes():
        listing = command(lab, "history", f"--history-dir={disk}/history", "-o", "json").stdout
        return [it["cause"] for it in sorted(json.loads(listing)["sessions"], key=lambda it: it["id"])]

    def dropped_after_an_exec():
        assert exec_works(lab)
        return hangup.metrics()("hangup_log_lines_dropped_total", log="history")

    eventually(lambda: exec_works(lab))
    eventually(causes, ["completed"].__eq__)
    assert lab.node("dd", "if=/dev/zero", f"of={disk}/ballast", "count=1000", check=False).returncode
    eventually(dropped_after_an_exec)
    shell = Shell(lab)
    assert causes()[0] == "completed"

    lab.node("rm", disk / "ballast")
    eventually(causes, lambda causes: causes[-1] == "open" and causes.count("open") == 1)
    assert shell.answers() and shell.finish() == 0
    found = eventually(causes, lambda causes: causes[-1] == "completed")
    assert found[0] == "completed" and set(found) <= {"completed", "unknown"}
