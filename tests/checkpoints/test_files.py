"""A fit's files end as an uninterrupted run's, and no row of another run's is lost."""

import itertools
import os

import keras
import pytest
from resuming import StoppedError, X, Y, interrupt, rerun, small_model, steps_trained, trains_anew

from surefit.checkpoints import files


def logging_to(path, mode=None):
    """With a mode, the script holds the log open. It crashes after the row of the epoch in `CRASH`."""

    def script(stop):
        def write(line):
            with path.open("a") as own:
                print(line, file=held or own, flush=True)
            if line == os.environ.get("CRASH"):
                raise StoppedError

        held = mode and path.open(mode)
        events = {"on_train_begin": lambda logs: write("begin"), "on_epoch_end": lambda epoch, logs: write(str(epoch))}
        try:
            small_model().fit(X, Y, 11, 4, verbose=0, callbacks=[stop, keras.callbacks.LambdaCallback(**events)])
        finally:
            held and held.close()

    return script


@pytest.mark.parametrize("mode", [None, "a", "w"])
def test_a_log_has_each_row_once(tmp_path, monkeypatch, mode):
    script = logging_to(log := tmp_path / "log", mode)
    interrupt(tmp_path / "run", script, (0, 1, 0))
    with monkeypatch.context() as patch, pytest.raises(StoppedError):
        patch.setenv("CRASH", "2")
        rerun(tmp_path / "run", script)
    for steps in (5, 0):
        rerun(tmp_path / "run", script)
        assert (log.read_text().split(), steps_trained()) == (["begin", "0", "1", "2", "3"], steps)


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_another_runs_rows_stay(tmp_path, monkeypatch, has_checkpoint):
    script = logging_to(log := tmp_path / "log")
    if has_checkpoint:
        interrupt(tmp_path / "run", script, (0, 1, 0))
    with monkeypatch.context() as patch, pytest.raises(StoppedError):
        patch.setenv("CRASH", "2")
        rerun(tmp_path / "run", script)
    log.write_text(log.read_text() + "other\n")
    rerun(tmp_path / "run", script)
    assert sorted(log.read_text().split()) == ["0", "1", "2", "3", "begin", "other"]


@pytest.mark.usefixtures("closed_logs")
def test_keras_files_follow_a_folder_that_is_named_after_the_time(tmp_path):
    times = itertools.count()

    def script(stop):
        (folder := tmp_path / str(next(times))).mkdir()
        keeper = keras.callbacks.ModelCheckpoint(folder / "{epoch}.weights.h5", save_weights_only=True)
        small_model().fit(
            X, Y, 11, 3, verbose=0, callbacks=[stop, keeper, keras.callbacks.CSVLogger(folder / "log.csv")]
        )
        return sorted(path.name for path in folder.iterdir()), (folder / "log.csv").read_text().count("\n")

    interrupt(tmp_path / "run", script, (0, 2, 0))
    assert rerun(tmp_path / "run", script) == ((["1.weights.h5", "2.weights.h5", "3.weights.h5", "log.csv"], 4), {})
    assert steps_trained() == 1


def test_a_file_too_large_to_keep_that_has_changed_makes_the_fit_train_anew(tmp_path, monkeypatch):
    def script(stop):
        keeper = keras.callbacks.ModelCheckpoint(tmp_path / "m.weights.h5", save_weights_only=True)
        small_model().fit(X, Y, verbose=0, callbacks=[keeper, stop])

    monkeypatch.setattr(files, "_MOST_BYTES", 0)
    rerun(tmp_path / "run", script)
    assert (rerun(tmp_path / "run", script)[1], steps_trained()) == ({}, 0)
    (tmp_path / "m.weights.h5").write_text("a later fit's")
    assert "m.weights.h5" in trains_anew(tmp_path / "run", script)
