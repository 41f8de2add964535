"""How the processes of a job agree on a checkpoint and on their last step, with threads for processes."""

import shutil
import threading

import pytest
from support import ROOT
from threaded_job import MemoryStore, in_each, members

from surefit.checkpoints import distributed, last_step
from surefit.checkpoints.lookup import Choice
from surefit.checkpoints.store import CheckpointStore
from surefit.checkpoints.termination import Termination
from surefit.protocol.journal import Journal


@pytest.fixture
def key_values():
    return MemoryStore()


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "tests/stored/checkpoints-1", tmp_path / "run")


def checkpointers(key_values, *folders):
    """A process on each host, and their journals."""
    journals = [Journal(None, []) for _ in folders]
    places = zip(members(*[1] * len(folders)), folders, journals, strict=True)
    found = [
        distributed.DistributedCheckpoints(member, lambda: key_values, CheckpointStore(folder, journal), journal)
        for member, folder, journal in places
    ]
    return found, journals


def newest(own, number):
    """What all agree on, if rank 0 takes the newest whole checkpoint of that fit."""

    def choose():
        read = ((entry, own._store.read(entry)) for entry in own._store.of_format_1(number))
        return next((Choice(entry, content) for entry, content in read if content), Choice())

    return own.agree_on(number, choose, dict)


def test_all_take_the_checkpoint_that_rank_0_finds_whole(key_values, folder):
    (folder / "fit-0001-00000002.surefit").write_bytes(b"torn")
    job, journals = checkpointers(key_values, folder, folder, folder)
    found = in_each(job, lambda own: newest(own, 1))
    assert [(choice.entry.name, choice.content["step"]) for choice in found] == [("fit-0001-00000001.surefit", 2)] * 3
    assert [len(journal.findings) for journal in journals] == [1, 0, 0]
    assert in_each(job, lambda own: newest(own, 2).entry) == [None] * 3
    assert (key_values, len(list(folder.iterdir()))) == ({}, 2)


@pytest.mark.parametrize("fit", [1, 2], ids=["resuming", "starting"])
def test_a_folder_that_is_not_shared_stops_all_by_name(key_values, folder, monkeypatch, fit):
    monkeypatch.setattr(distributed, "SECONDS_TO_APPEAR", 0)
    job, journals = checkpointers(key_values, folder, folder, shutil.copytree(folder, folder.with_name("copy")))
    assert [repr(ending) for ending in in_each(job, lambda own: newest(own, fit))] == ["SystemExit(2)"] * 3
    for (found,) in (journal.findings for journal in journals):
        assert found.code == "checkpoint-dir-not-shared"
        assert found.evidence.startswith("rank 2, on node 2: FileNotFoundError")


@pytest.mark.parametrize("signalled", [0, 2])
def test_a_signal_to_one_process_brings_all_to_the_same_step(key_values, folder, monkeypatch, signalled):
    monkeypatch.setattr(last_step, "_SECONDS_BETWEEN_LOOKS", 0.01)
    collective = threading.Barrier(3, timeout=30)

    def fit(own):
        termination, stops, step = Termination(), [], 0
        last = last_step.LastStep(own, termination, 1)
        with last.watching():
            while len(stops) < 3:
                if last.is_reached():
                    termination.cancel_deadline()
                    last.leave_together()
                    stops.append(step)
                elif own.member.rank == signalled:
                    termination.ask()
                if len(stops) < 3:
                    collective.wait()
                step += 1
        return stops

    first, *others = in_each(checkpointers(key_values, folder, folder, folder)[0], fit)
    assert (len(set(first)), others, key_values) == (3, [first] * 2, {})


def test_a_signal_after_the_last_step_reaches_all_at_the_end_of_the_fit(key_values, folder):
    def fit(own):
        termination = Termination()
        termination.is_asked = own.member.rank == 1
        last_step.LastStep(own, termination, 1).finish_together()
        termination.cancel_deadline()
        return termination.is_asked

    assert in_each(checkpointers(key_values, folder, folder)[0], fit) == [True, True]
