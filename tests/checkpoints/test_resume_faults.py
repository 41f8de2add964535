"""Checkpoints that are damaged, foreign or unwritable, and processes that really die."""

import errno
import importlib
import json
import os
import random
import shutil
import signal
import sys
import zipfile

import keras
import numpy as np
import pytest
from resuming import (
    Augmented,
    Stop,
    StoppedError,
    X,
    Y,
    checkpoints_in,
    contents,
    interrupt,
    plain_script,
    rerun,
    small_model,
    steps_trained,
    trains_anew,
    uninterrupted,
)
from support import ROOT, assert_same, capture, run

from surefit.checkpoints import archive, resuming, termination
from surefit.findings import RefusalError
from surefit.protocol import checkpoints
from surefit.state import values


@pytest.fixture(scope="module")
def expected():
    return uninterrupted(plain_script)


@pytest.fixture
def folder(tmp_path):
    """Two checkpoints of `plain_script` in format 1, after steps (0, 0, 1) and (0, 1, 0). Never regenerate them."""
    return shutil.copytree(ROOT / "tests/stored/checkpoints-1", tmp_path / "run")


def test_a_stored_checkpoint_of_format_1_resumes_and_other_files_stay(folder, expected):
    others = {"notes.txt": b"mine", "fit-0001-00000001.surefit.bak": b"mine", "fit-00001-00000009.surefit": b"mine"}
    for name, content in others.items():
        (folder / name).write_bytes(content)
    before = checkpoints.progress(folder)
    with checkpoints_in(folder) as journal:
        assert_same(plain_script(Stop()), expected)
    assert [found.code for found in journal.findings] == ["resumed-from-checkpoint", "checkpoint-partly-checked"]
    assert (journal.findings[0].summary, steps_trained()) == ("fit 1 goes on in epoch 2, after 1 step", 5)
    assert [name[-15:] for name in contents(folder).keys() - others.keys()] == ["-result.surefit"]
    assert others.items() <= contents(folder).items()
    assert checkpoints.progress(folder) != before


def test_a_torn_checkpoint_falls_back_to_the_one_before(folder, expected):
    newest = max(folder.iterdir())
    newest.write_bytes(newest.read_bytes()[:-100])
    with checkpoints_in(folder) as journal:
        assert_same(plain_script(Stop()), expected)
    corrupt, resumed, _ = journal.findings
    assert (corrupt.code, resumed.summary) == ("checkpoint-corrupt", "fit 1 goes on in epoch 1, after 2 steps")


def test_no_flipped_bit_changes_what_is_read(folder):
    def read():
        return json.dumps(archive.read(path), default=lambda array: array.tolist())

    path, choices, refused = max(folder.iterdir()), random.Random(0), 0
    whole, sound = path.read_bytes(), read()
    for _ in range(200):
        damaged = bytearray(whole)
        damaged[choices.randrange(len(whole))] ^= 1 << choices.randrange(8)
        path.write_bytes(damaged)
        try:
            found = read()
        except Exception as error:
            assert not isinstance(error, archive.OtherFormatError)
            refused += 1
        else:
            assert found == sound
    assert refused > 100


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: {"x": X[::-1]}, "data: x was rows (22, 3)"),
        (lambda: {"optimizer": keras.optimizers.Adam(0.05)}, "optimizer was SGD, and is Adam"),
        (lambda: {"optimizer": keras.optimizers.SGD(0.5)}, "optimizer: learning_rate was 0.05"),
        (lambda: {"metrics": ["mae"]}, "metrics: 0 was absent, and is mae"),
        (lambda: {"loss_weights": 2.0}, "loss_weights was None, and is 2.0"),
        (lambda: {"epochs": 4}, "epochs was 3, and is 4"),
    ],
)
def test_a_checkpoint_of_another_fit_in_format_1_is_kept_and_the_change_is_named(folder, change, named):
    before = contents(folder)
    assert named in trains_anew(folder, lambda stop: plain_script(stop, **change()))
    assert before.items() <= contents(folder).items()


def test_a_later_format_is_refused(folder):
    with zipfile.ZipFile(folder / "fit-0001-00000003.surefit", "w") as later:
        later.writestr("manifest.json", '{"format": 3}')
    before = contents(folder)
    with checkpoints_in(folder) as journal, pytest.raises(SystemExit, match="2"):
        plain_script(Stop())
    (found,) = journal.findings
    assert (found.code, "it has format 3" in found.evidence, contents(folder)) == ("checkpoint-mismatch", True, before)


def test_a_stored_checkpoint_of_format_2_opens_whole():
    """One of `plain_script`, after step (0, 1, 0). Never regenerate it."""
    (path,) = (ROOT / "tests/stored/checkpoints-2").iterdir()
    saved = archive.read(path)
    assert (checkpoints.Entry.parse(path.name).name, saved["format"], saved["epoch"], saved["step"]) == (
        path.name,
        2,
        1,
        1,
    )
    assert [item["value"].shape for item in saved["variables"]["model"]] == [(3, 1), (1,)]
    assert values.Decoder().decode(saved["script"]["History 1"]["epoch"]) == [0]


def test_a_full_disk_warns_once_and_training_goes_on(folder, expected, monkeypatch):
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(folder)
    monkeypatch.setattr(os, "fsync", fsync)
    with checkpoints_in(folder, every=0) as journal:
        assert_same(plain_script(Stop()), expected)
    assert [found.code for found in journal.findings][2:] == ["checkpoint-not-written"]
    assert contents(folder) == before


@pytest.mark.parametrize("part", ["script_state.ScriptState.before_callbacks", "lookup.choose"])
def test_a_fault_before_anything_is_restored_costs_neither_the_run_nor_its_checkpoints(
    folder, expected, monkeypatch, part
):
    before = contents(folder)
    monkeypatch.setattr(f"surefit.checkpoints.{part}", lambda *_: 1 / 0)
    actual, found = rerun(folder, plain_script, every=0)
    assert_same(actual, expected)
    assert ("ZeroDivisionError" in found["resume-failed"], contents(folder)) == (True, before)


@pytest.mark.parametrize("part", ["variables.restore", "position.Position.restore"])
def test_a_fault_in_restoring_stops_the_run_and_the_next_trains_anew(folder, expected, monkeypatch, part):
    before = sorted(contents(folder).values())
    with monkeypatch.context() as patch, checkpoints_in(folder) as journal:
        patch.setattr(f"surefit.checkpoints.{part}", lambda *_: 1 / 0)
        with pytest.raises(SystemExit, match="2"):
            plain_script(Stop())
    assert (journal.findings[-1].code, steps_trained(), sorted(contents(folder).values())) == (
        "resume-failed",
        0,
        before,
    )
    assert_same(rerun(folder, plain_script)[0], expected)


def test_an_error_from_data_that_is_read_again_is_the_scripts(tmp_path, monkeypatch):
    def script(stop):
        small_model().fit(Augmented(), verbose=0, callbacks=[stop])

    interrupt(tmp_path, script, (0, 0, 1))
    original = resuming.Resumption.finish
    monkeypatch.setattr(
        resuming.Resumption, "finish", lambda own: monkeypatch.delattr(np.random, "rand") or original(own)
    )
    with pytest.raises(AttributeError, match="rand"):
        rerun(tmp_path, script)


def test_sigterm_ends_a_fit_that_never_reaches_its_next_step(tmp_path, monkeypatch):
    def hang(logs):
        signal.raise_signal(signal.SIGTERM)
        while True:
            signal.pause()

    monkeypatch.setattr(termination, "PATIENCE_SECONDS", 0.2)
    with checkpoints_in(tmp_path), pytest.raises(StoppedError):
        small_model().fit(X, Y, callbacks=[keras.callbacks.LambdaCallback(on_train_begin=hang)])


def test_a_folder_serves_one_run_at_a_time(tmp_path):
    with checkpoints.claim(tmp_path / "new"), pytest.raises(RefusalError, match="another run is using"):
        checkpoints.claim(tmp_path / "new").__enter__()
    with checkpoints.claim(tmp_path / "new"), pytest.raises(RefusalError, match="can't keep checkpoints"):
        checkpoints.claim(tmp_path / "new/surefit.lock").__enter__()


def test_a_folder_that_others_can_write_to_is_not_resumed_from(folder):
    folder.chmod(0o777)
    with pytest.raises(RefusalError, match="other users can write"):
        checkpoints.claim(folder).__enter__()
    assert folder.stat().st_mode & 0o777 == 0o777


def test_checkpoints_and_a_folder_of_their_own_are_the_owners_alone(tmp_path, folder):
    def modes(place):
        return place.stat().st_mode & 0o777, {path.stat().st_mode & 0o777 for path in place.glob("*surefit*")}

    (project := tmp_path / "project").mkdir()
    (project / "train.py").touch()
    (project / "surefit.partial").touch(0o644)
    for place in (project, folder):
        place.chmod(0o755)
    for place, expected in {tmp_path / "new": 0o700, folder: 0o700, project: 0o755}.items():
        with checkpoints.claim(place):
            rerun(place, plain_script)
        assert modes(place) == (expected, {0o600})


DYING = """
    import os, random, signal, sys, threading, time
    sys.modules["tensorflow"] = None
    import keras, numpy as np

    class Die(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            os.environ["STEPS_LEFT"] = str(left := int(os.environ["STEPS_LEFT"]) - 1)
            if left <= 0:
                time.sleep(0.05)  # however slow the disk, the fit doesn't finish first
            if left == 0:
                DEATHS[os.environ["DEATH"]]()

    def kill():
        os.kill(os.getpid(), signal.SIGKILL)

    def kill_in_a_write():
        setattr(os, "fsync", lambda descriptor: kill())

    DEATHS = {
        "at-random": lambda: threading.Timer(0.08, kill).start(),
        "in-a-write": kill_in_a_write,
        "terminated": lambda: os.kill(os.getpid(), signal.SIGTERM),
    }
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
    model = keras.Sequential([keras.layers.Dropout(0.3), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse")
    log = keras.callbacks.CSVLogger("log.csv", append=True)
    history = model.fit(x, x[:, :1], 4, 40, verbose=0, callbacks=[Die(), log])
    print(model.get_weights(), history.history, open("log.csv").read())
    os.rename("log.csv", "done.csv")
"""


@pytest.mark.thorough
def test_a_run_that_is_terminated_and_killed_ends_as_an_uninterrupted_one(tmp_path, script):
    path, folder = script(DYING), tmp_path / "run"

    def die(how, steps, every):
        options = "--off", "doctor", "--checkpoint-dir", folder, "--checkpoint-every", every
        return run(*options, path, env={"DEATH": how, "STEPS_LEFT": steps}, cwd=tmp_path)

    expected = capture([sys.executable, path], {"STEPS_LEFT": 999}, cwd=tmp_path).stdout
    assert die("terminated", 21, 600).returncode == 128 + signal.SIGTERM
    assert checkpoints.progress(folder) == 1
    assert die("at-random", 13, 0).returncode == die("in-a-write", 30, 0).returncode == 128 + signal.SIGKILL
    assert (folder / "surefit.partial").exists()
    last = die("never", 999, 600)
    assert (last.stdout, last.report.codes) == (expected, ["resumed-from-checkpoint", "steps-not-fused"])
    assert not (folder / "surefit.partial").exists()


def test_a_library_outside_site_packages_is_not_searched_as_the_scripts_own(tmp_path, monkeypatch):
    for name in ("a_library", "a_project"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").touch()
    (tmp_path / "a_library-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    names = [importlib.import_module(name).__name__ for name in ("a_library", "a_project", "surefit.findings")]
    assert list(map(values.is_scripts_own, names)) == [False, True, False]
