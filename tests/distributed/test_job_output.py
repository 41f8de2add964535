"""Who writes a file and who waits, with threads for processes. backends/torch has the same through Keras."""

import errno
import threading
import time
from pathlib import Path

import pytest
from threaded_job import MemoryStore, in_each, members

from surefit.distributed import access_order
from surefit.distributed.output.files import Files
from surefit.protocol.journal import Journal


class Process:
    def __init__(self, member, key_values, barrier):
        self.rank, self.node, self.wrote = member.rank, member.node, []
        self.turns = access_order.FileAccessOrder(lambda: key_values, member.rank, member.size)
        self.journal = Journal(None, [])
        self.files = Files(member, self.turns, self.journal)
        self.own_barrier = barrier.wait

    def step(self):
        self.turns.tick()
        self.own_barrier()

    def save(self, path, text, seconds=0.0):
        def write(target):
            self.wrote.append(text)
            with Path(target).open("w") as file:
                time.sleep(seconds)
                file.write(text)

        self.files.write(path, write)

    def load(self, path, seconds=0.0):
        return self.files.read(path, lambda: time.sleep(seconds) or path.read_text())


class Job(list):
    def __init__(self, *per_node):
        self.key_values, barrier = MemoryStore(), threading.Barrier(sum(per_node), timeout=30)
        super().__init__(Process(member, self.key_values, barrier) for member in members(*per_node))

    def run(self, script):
        def whole(process):
            try:
                return script(process)
            finally:
                process.turns.close()

        return in_each(self, whole)

    @property
    def wrote(self):
        return [process.wrote for process in self]

    @property
    def codes(self):
        return [[found.code for found in process.journal.findings] for process in self]


@pytest.fixture(autouse=True)
def quick_marks(monkeypatch):
    monkeypatch.setattr(access_order, "_SECONDS_BETWEEN_MARKS", 0.01)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def test_rank_0_writes_and_all_find_the_whole_file(path):
    def script(process):
        process.save(path, "model", seconds=0.1)
        return path.read_text()

    job = Job(2, 2)
    assert job.run(script) == ["model"] * 4
    assert (job.wrote, job.codes) == ([["model"], [], [], []], [[]] * 4)


def test_a_file_is_not_written_over_while_another_process_loads_it(path):
    def script(process):
        loaded = []
        for text in "abc":
            process.save(path, text)
            loaded.append(process.load(path, seconds=0.05 * process.rank))
        return loaded

    job = Job(1, 1)
    assert job.run(script) == [["a", "b", "c"]] * 2
    assert job.wrote[1] == []


def test_a_host_with_its_own_disk_writes_one_copy_over_a_stale_one(tmp_path):
    paths = [tmp_path / name / "model" for name in ("first", "second")]
    for path in paths:
        path.parent.mkdir()
        path.write_text("old")

    def script(process):
        process.save(paths[process.node], "new", seconds=0.02)
        return paths[process.node].read_text()

    job = Job(2, 2)
    assert job.run(script) == ["new"] * 4
    assert (job.wrote, job.codes) == ([["new"], [], ["new"], []], [[], [], ["output-not-shared"], []])
    assert list(paths[1].parent.iterdir()) == [paths[1]]


@pytest.mark.parametrize("alone", [0, 1])
def test_saves_of_one_process_leave_the_later_ones_in_step(path, alone):
    def script(process):
        loaded = []
        for epoch in range(3):
            if process.rank == alone:
                process.save(path.with_name("alone"), f"alone {epoch}")
            process.step()
            process.save(path, f"all {epoch}", seconds=0.02)
            loaded.append(path.read_text())
            process.step()
        return loaded

    job = Job(2)
    assert job.run(script) == [["all 0", "all 1", "all 2"]] * 2
    assert path.with_name("alone").read_text() == "alone 2"
    assert job.wrote[1] == ["alone 0", "alone 1", "alone 2"] * alone
    assert job.codes == [[], ["output-not-shared"] * alone]


def test_a_load_waits_for_a_save_that_only_rank_0_makes(path):
    def script(process):
        if process.rank == 0:
            process.load(path)
            process.save(path, "new", seconds=0.1)
        return process.load(path)

    path.write_text("old")
    job = Job(2)
    assert job.run(script) == ["new"] * 2
    assert job.codes == [[], []]


def test_the_wait_for_a_process_in_the_scripts_own_barrier_ends_but_not_that_for_a_slow_write(path, monkeypatch):
    def script(process):
        process.save(path, "slow", seconds=1.5)
        if process.rank == 1:
            process.save(path.with_name("alone"), "alone")
        process.own_barrier()

    monkeypatch.setattr(access_order, "PATIENCE_SECONDS", 0.7)
    job = Job(2)
    assert job.run(script) == [None] * 2
    assert (job.wrote, job.codes) == ([["slow"], ["alone"]], [[], ["output-out-of-step", "output-not-shared"]])


def test_the_error_of_rank_0_is_raised_in_all(tmp_path):
    errors = Job(1, 1).run(lambda process: process.save(tmp_path / "absent/model", "model"))
    assert [(type(error), error.errno) for error in errors] == [(FileNotFoundError, errno.ENOENT)] * 2
    assert "absent/model" in str(errors[1])
    assert "rank 0" in errors[1].__notes__[0]


def test_a_download_is_made_once_for_each_disk(tmp_path):
    def script(process):
        def download():
            process.wrote.append("download")
            (path := tmp_path / f"data-{process.node}").write_text("rows")
            if process.node == 0:  # so that the other host can't find it
                return str(path.rename(tmp_path / "moved").with_name(path.name))
            return str(path)

        return Path(process.files.fetch("url", download)).name

    job = Job(2, 2)
    assert job.run(script) == ["data-0", "data-0", "data-1", "data-1"]
    assert job.wrote == [["download"], [], ["download"], []]


def test_the_store_does_not_grow(path):
    def script(process):
        for epoch in range(100):
            process.step()
            process.save(path, str(epoch))

    job = Job(2)
    assert job.run(script) == [None] * 2
    assert len(job.key_values) < 25
