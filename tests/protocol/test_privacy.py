"""What a report and a snapshot leave out, and what they must keep."""

import json
import stat
from dataclasses import replace
from pathlib import Path

import pytest
from support import SUREFIT, capture, surefit_on

from surefit.doctor import stored
from surefit.doctor.judge import judge
from surefit.doctor.software.facts import File, Toolchain
from surefit.findings import finding
from surefit.protocol.privacy import Redactor
from surefit.runtime import session

VARIABLES = {
    "API_TOKEN": "open sesame",
    "ODD_NAME": "x7Kq93bZ",
    "DATABASE": "postgres://me:swordfish@db/main",
    "DATA": "/data/Acme Corp",
    "LONG_KEY": "0123456789abcdefghij",
    "STAGE": "training",
}


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("403 for https://me:pw@data.example:8/a/b.npz?sig=abc.", "403 for https://data.example:8/REDACTED."),
        ("can't list 's3://acme/x'", "can't list 's3://REDACTED'"),
        ("with url: /v1/acme?k=abc&page=2 (Caused by", "with url: /PRIVATE0?k=REDACTED&page=REDACTED (Caused by"),
        ("open sesame, open+sesame, x7Kq93bZ or swordfish", "REDACTED, REDACTED, REDACTED or REDACTED"),
        ("{'Authorization': 'Bearer abc123xyz'}", "{'Authorization': REDACTED}"),
        ("login(password='a b', api_key=abc)", "login(password=REDACTED, api_key=REDACTED)"),
        ("['curl', '--token', 'abc'] hf_abcdefghijklmnopqr", "['curl', '--token', REDACTED] REDACTED"),
        ('File "/lab/my project (2)/train.py", line 3', 'File "/PRIVATE0/train.py", line 3'),
        (
            "/lab/env/lib/python3.11/site-packages/keras/src/a.py",
            "/PRIVATE0/lib/python3.11/site-packages/keras/src/a.py",
        ),
        ("No such file: 'patients/ann.csv'", "No such file: 'PRIVATE0.csv'"),
        ("run in /data/Acme Corp", "run in /PRIVATE0"),
        ("in ~/acme, ../acme, /a/b c/lib64:/a/d/lib64", "in PRIVATE0, PRIVATE1, /PRIVATE2/lib64:/PRIVATE3/lib64"),
        ("/usr/src/acme/x.py /dev/shm/acme", "/PRIVATE0/x.py /PRIVATE1"),
        ("cut short: 0123456789a...", "cut short: REDACTED"),
        ("amartin's job", "USER's job"),
    ],
)
def test_what_is_private_goes(monkeypatch, text, shared):
    monkeypatch.setenv("SUDO_USER", "amartin")
    assert Redactor(VARIABLES.items()).fields({"evidence": text}) == {"evidence": shared}


@pytest.mark.parametrize(
    "text",
    [
        "while training, dense/kernel took 3 ms/step on /job:localhost/replica:0/task:0/device:GPU:0",
        "/usr/local/cuda-12.1/lib64/libcudart.so.12 and /dev/shm: CUDA_ERROR_UNKNOWN in xla/service/gpu.cc:12",
        "1 / 2 of the tokens, and/or 3/4",
    ],
)
def test_what_is_public_stays(monkeypatch, text):
    monkeypatch.setenv("SUDO_USER", "cuda")
    assert Redactor(VARIABLES.items()).fields({"evidence": text}) == {"evidence": text}


def test_no_secret_changes_a_word_of_the_format():
    assert Redactor([("DB_PASSWORD", "script")]).fields({"phase": "script"}) == {"phase": "script"}


def test_interfaces_lose_their_addresses_and_stay_apart():
    host = {"interfaces": ["enx00e04c680001", "wlx00c0ca9a1b2c", "enp5s0"], "nccl_interfaces": "=wlx00c0ca9a1b2c"}
    assert Redactor().fields(host) == {"interfaces": ["enxMAC0", "wlxMAC1", "enp5s0"], "nccl_interfaces": "=wlxMAC1"}


def test_a_crashs_report_holds_no_token_and_no_folder(script, tmp_path):
    source = """
        import os
        os.environ["FROM_A_DOTENV_KEY"] = "second" + "secret"
        raise ConnectionError(f"{os.environ['API_TOKEN']} {os.environ['FROM_A_DOTENV_KEY']} {os.getcwd()}")
    """
    path = script(source, "acme/train.py")
    result = capture([*SUREFIT, "run", "--report", "r.json", path], env={"API_TOKEN": "firstsecret"}, cwd=path.parent)
    assert f"firstsecret secondsecret {path.parent}" in result.stderr
    report = path.with_name("r.json")
    assert json.loads(report.read_text())["crashes"][0]["stacks"].endswith("Error: REDACTED REDACTED /PRIVATE0\n")
    assert ("acme" in report.read_text(), stat.S_IMODE(report.stat().st_mode)) == (False, 0o600)


def test_a_notebooks_report_is_redacted_too():
    with surefit_on(1) as report:
        session.current.journal.add(finding("cache-not-writable", "can't write to /lab/acme", seen=""))
    assert report["findings"][0]["summary"] == "can't write to /PRIVATE0"


def test_a_saved_snapshot_keeps_what_the_rules_read_in_a_path(tmp_path):
    snapshot = stored.load(Path(__file__).parent.with_name("stored") / "snapshot-1.json")
    spare = File("/lab/Acme Corp/nvvm/libdevice/libdevice.10.bc", "spare")
    software = replace(snapshot.software, toolchains=(Toolchain("tensorflow", spare_libdevice=spare),))
    snapshot = replace(
        snapshot, software=replace(software, consulted=("/lab/Acme Corp",), variables={"CUDA_HOME": "Acme"})
    )
    stored.save(snapshot, tmp_path / "s.json")
    assert "Acme" not in (tmp_path / "s.json").read_text()
    live, saved = (
        [(one.finding.code, one.finding.severity, bool(one.remedy)) for one in judge(source)]
        for source in (snapshot, stored.load(tmp_path / "s.json"))
    )
    assert saved == live
    assert any(code == "libdevice-not-found" and has_remedy for code, _, has_remedy in saved)
