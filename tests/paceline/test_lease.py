import itertools
import json
import threading
from types import SimpleNamespace

import pytest

from paceline import PacelineError
from paceline.runs import lease
from paceline.runs.lease import Lease
from policy.storage import open_path


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path, monkeypatch):
    """Each driver seems to be on a machine of its own."""
    names = itertools.count()
    monkeypatch.setattr(lease, "_this_machine", lambda: [f"pod-{next(names)}"])
    monkeypatch.setattr(lease, "RENEW_S", 0.2)
    return open_path(str(tmp_path) if request.param == "disk" else f"{request.getfixturevalue('bucket')}/run")


def test_a_live_run_is_refused_and_one_that_ended_is_not_waited_for(folder):
    first = Lease(folder)
    with pytest.raises(PacelineError, match=r"being trained right now, by process \d+ on pod-0"):
        Lease(folder)
    first.confirm()
    first.release()
    assert not (folder / ".lease").exists()
    Lease(folder).release()


def test_a_silent_holder_is_succeeded_and_cannot_write_when_it_wakes(folder, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_S", 0.5)
    with monkeypatch.context() as patch:
        patch.setattr(Lease, "_keep", lambda _: None)
        frozen = Lease(folder)
    successor = Lease(folder)
    with pytest.raises(PacelineError, match="on pod-1"):
        frozen.confirm()
    frozen.release()
    assert json.loads((folder / ".lease").read_text())["machine"] == ["pod-1"]
    successor.release()


def test_on_the_same_machine_a_dead_holder_is_known_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_S", threading.TIMEOUT_MAX)
    first = Lease(open_path(str(tmp_path)))
    record = json.loads((tmp_path / ".lease").read_text())
    first.release()
    # Its process id has since been given to another process.
    (tmp_path / ".lease").write_text(json.dumps(record | {"began": record["began"] - 60}))
    Lease(open_path(str(tmp_path))).release()


def test_every_renewal_has_the_same_size(folder, monkeypatch):
    held, sizes = Lease(folder), set()
    for now in (9.5, 10.123456789):
        with monkeypatch.context() as patch:
            patch.setattr(lease, "time", SimpleNamespace(monotonic=lambda now=now: now))
            held._renew()
        sizes.add(len((folder / ".lease").read_bytes()))
    held.release()
    assert len(sizes) == 1
