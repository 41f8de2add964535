from dataclasses import replace

import msgspec
import pytest
from real_wheels import EXPECTED, GPUS, capability, expected_verdict

from surefit.doctor.builds.build import Build, Fatbins
from surefit.doctor.builds.releases import known_releases
from surefit.doctor.judge import judge as judge_everything
from surefit.doctor.machine import Driver, Gpu, Host
from surefit.doctor.rules.builds import RULES, describe
from surefit.doctor.snapshot import Snapshot
from surefit.doctor.software.facts import Software

PUBLISHED = {(release.build.distribution, release.build.version): release.build for release in known_releases()}
TF_2_22, TF_2_18, TF_2_4, TF_2_1 = (PUBLISHED["tensorflow", each] for each in ("2.22.0", "2.18.0", "2.4.1", "2.1.0"))
TORCH_2_14, TORCH_2_7 = PUBLISHED["torch", "2.14.1"], PUBLISHED["torch", "2.7.1"]
JAX = PUBLISHED["jax-cuda12-pjrt", "0.10.2"]
UP_TO_VOLTA = ("35", "37", "52", "60", "61", "70")
TF_1_14 = Build(
    "tensorflow",
    "tensorflow-gpu",
    "1.14.0",
    cuda="10.0",
    fatbins=(Fatbins(246, UP_TO_VOLTA, UP_TO_VOLTA, (6, 3), 117_780_062), Fatbins(1, UP_TO_VOLTA)),
)


def machine(build, *gpus, driver="580.65.06", cuda=None, python="3.11.7", **variables):
    present = tuple(Gpu(index, capability=gpu) for index, gpu in enumerate(gpus))
    return Snapshot(Driver(driver, cuda, gpus=present), software=Software(python, builds=(build,), variables=variables))


def judge(snapshot):
    advice = [each for rule in RULES for each in rule(snapshot)]
    by_code = {each.finding.code: each for each in advice}
    assert len(by_code) == len(advice)
    return by_code


def severities(snapshot):
    return {code: advice.finding.severity for code, advice in judge(snapshot).items()}


@pytest.mark.parametrize(
    ("code", "verdicts"),
    [
        ({"sass": ("86",)}, {"8.0": "cannot_run", "8.6": "native", "8.9": "native", "9.0": "cannot_run"}),
        ({"ptx": ("86",)}, {"8.0": "cannot_run", "8.6": "ptx_jit", "12.0": "ptx_jit"}),
        ({"sass": ("100a",)}, {"10.0": "native", "10.3": "cannot_run"}),
        ({"ptx": ("90a",)}, {"9.0": "ptx_jit", "10.0": "cannot_run"}),
        ({"sass": ("103f",)}, {"10.0": "cannot_run", "10.3": "native", "11.0": "cannot_run"}),
        ({"ptx": ("120f",)}, {"12.0": "ptx_jit", "12.1": "ptx_jit", "13.0": "cannot_run"}),
    ],
)
def test_where_each_kind_of_target_runs(code, verdicts):
    build = replace(JAX, fatbins=(Fatbins(1, **code),))
    assert {gpu: describe(build, capability(gpu))["verdict"] for gpu in verdicts} == verdicts


@pytest.mark.parametrize("wheel", [wheel for wheel in EXPECTED if (wheel.name, wheel.version) in PUBLISHED], ids=str)
def test_the_known_releases_get_their_established_verdicts(wheel):
    for gpu in GPUS:
        assert describe(PUBLISHED[wheel.name, wheel.version], capability(gpu)) == expected_verdict(wheel, gpu)


def test_tensorflow_1_14_takes_half_an_hour_to_start_on_four_rtx_3090s():
    advice = judge(machine(TF_1_14, *[(8, 6)] * 4, driver="455.32.00", cuda=(11, 1), python="3.7.9"))
    assert set(advice) == {"ptx-jit-missing-sass", "cuda10-libs-on-ampere"}
    jit = advice["ptx-jit-missing-sass"]
    assert (jit.finding.severity, jit.backend) == ("warning", "tensorflow")
    assert "247 groups of kernels, 0 have machine code for this GPU, 246 only PTX and 1 nothing" in jit.finding.evidence
    assert "install tensorflow==2.10.1 (for CUDA 11.2), or tensorflow[and-cuda]==2.22.0" in jit.finding.fix
    assert "needs Python 3.10 or later, and driver 525 or later" in jit.finding.fix
    assert "CUDA_CACHE_MAXSIZE=4294967296" in jit.finding.fix
    assert jit.remedy.variables == {"CUDA_CACHE_MAXSIZE": "4294967296"}
    assert "nvidia-tensorflow" in advice["cuda10-libs-on-ampere"].finding.fix


@pytest.mark.parametrize(
    "snapshot",
    [
        machine(TF_1_14, (7, 5), driver="440.33", cuda=(10, 2)),
        machine(TF_2_1, (6, 1), (6, 1), driver="440.64"),
        machine(TF_2_22, (8, 6), driver="525.60.13", cuda=(12, 0)),
        machine(TORCH_2_14, (7, 5), (12, 0)),
        machine(TORCH_2_14, (9, 0), driver="535.104", cuda=(13, 0)),
        machine(JAX, (6, 1), (9, 0), (12, 0)),
        machine(TF_1_14),
        machine(Build("torch", "torch", "unknown"), (8, 6)),
    ],
    ids=["2080-ti", "1070s", "minor-compatibility", "torch", "compatibility-package", "jax", "no-gpu", "no-code-found"],
)
def test_a_healthy_pairing_gets_no_finding(snapshot):
    assert judge(snapshot) == {}


def test_a_few_small_kernels_are_no_cause_for_a_warning():
    assert severities(machine(TF_2_22, (9, 0))) == {"ptx-jit-missing-sass": "info"}
    assert "==2.22.0" not in judge(machine(TF_2_22, (9, 0)))["ptx-jit-missing-sass"].finding.fix
    assert severities(machine(TF_2_4, (9, 0))) == {"ptx-jit-missing-sass": "warning"}


@pytest.mark.parametrize(
    ("variable", "severity"), [("CUDA_CACHE_DISABLE", "warning"), ("CUDA_DISABLE_PTX_JIT", "error")]
)
def test_variables_that_make_jit_worse(variable, severity):
    advice = judge(machine(TF_2_22, (9, 0), **{variable: "1"}))["ptx-jit-missing-sass"]
    assert (advice.finding.severity, advice.remedy) == (severity, None)
    assert f"{variable}=1" in advice.finding.evidence
    assert f"unset {variable}" in advice.finding.fix
    assert judge(machine(TF_2_22, (9, 0), **{variable: "0"}))["ptx-jit-missing-sass"].remedy


@pytest.mark.parametrize(
    ("build", "gpu", "code", "fix"),
    [
        (TORCH_2_14, (6, 1), "gpu-too-old-for-wheel", "install torch==2.7.1"),
        (PUBLISHED["torch", "2.9.1"], (6, 1), "gpu-too-old-for-wheel", "install torch==2.7.1"),
        (TORCH_2_7, (12, 0), "no-kernel-image-for-gpu", "install torch==2.14.1"),
        (TF_2_18, (12, 0), "tf-wheel-lacks-blackwell", "0.10.2 (for CUDA 12.9) and `surefit run --backend jax`"),
        (
            TF_2_22,
            (5, 2),
            "gpu-too-old-for-wheel",
            "install tensorflow==2.10.1 (for CUDA 11.2; needs Python 3.7 to 3.10)",
        ),
        (TF_1_14, (3, 0), "gpu-too-old-for-wheel", "no release of tensorflow that Surefit knows"),
        (replace(TF_1_14, fatbins=(Fatbins(9, ("70",)),)), (8, 6), "no-kernel-image-for-gpu", "install tensorflow["),
    ],
)
def test_a_build_without_code_is_an_error_that_names_a_way_out(build, gpu, code, fix):
    assert severities(machine(build, gpu)) == {code: "error"}
    finding = judge(machine(build, gpu))[code].finding
    assert fix in finding.fix
    assert f"{describe(build, gpu)['no_code']} nothing" in finding.evidence


def test_ptx_does_not_save_tensorflow_s_xla_on_blackwell():
    both = {"ptx-jit-missing-sass": "warning", "tf-wheel-lacks-blackwell": "warning"}
    assert severities(machine(TF_2_22, (12, 0))) == both
    assert severities(machine(replace(TF_2_22, cuda="12.8"), (12, 0))) == {"ptx-jit-missing-sass": "warning"}


def test_each_kind_of_gpu_is_judged_and_a_hidden_one_is_not():
    snapshot = machine(TORCH_2_14, (8, 6), (6, 1))
    assert "6.1" in judge(snapshot)["gpu-too-old-for-wheel"].finding.summary
    first, second = snapshot.driver.gpus
    assert not judge(
        replace(snapshot, driver=replace(snapshot.driver, gpus=(first, replace(second, is_visible=False))))
    )


@pytest.mark.parametrize(
    ("build", "gpus", "driver", "reason", "fix"),
    [
        (
            TORCH_2_14,
            [(8, 6), (9, 0)],
            "570.86",
            "CUDA 13.0",
            "upgrade to driver 580 or later, or install torch==2.9.1",
        ),
        (TF_2_1, [(6, 1)], "410.48", "CUDA 10.1", "upgrade to driver 418 or later; no release of tensorflow"),
        (
            TF_2_22,
            [(9, 0)],
            "550.54",
            "PTX of version 8.5",
            "driver 555 or later, or install tensorflow[and-cuda]==2.18",
        ),
        (replace(TORCH_2_14, cuda="12.8"), [(8, 6)], "535.104", "zstd", "upgrade to driver 550 or later"),
    ],
)
def test_a_driver_that_is_too_old(build, gpus, driver, reason, fix):
    finding = judge(machine(build, *gpus, driver=driver))["driver-too-old-for-cuda"].finding
    assert finding.severity == "error"
    assert reason in finding.evidence
    assert driver in finding.evidence
    assert fix in finding.fix


def test_the_driver_is_not_judged_if_unknown_or_for_an_assumed_gpu():
    assert not judge(machine(TORCH_2_14, (8, 6), driver=None))
    assert not judge(replace(machine(TORCH_2_14, (6, 1), driver="470.57"), assumed_capability=(8, 6)))


@pytest.mark.parametrize("change", [{"cuda": "new"}, {"cuda": "12.x"}, {"fatbins": [{"count": 1, "sass": ["sm_86"]}]}])
def test_a_snapshot_with_a_malformed_build_does_not_load(change):
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(msgspec.to_builtins(JAX) | change, Build)


@pytest.mark.parametrize(
    ("build", "bad", "good", "code", "names_a_release"),
    [
        (TORCH_2_14, (3, 5), (8, 6), "gpu-too-old-for-wheel", False),
        (TORCH_2_7, (12, 0), (8, 6), "no-kernel-image-for-gpu", True),
        (TF_1_14, (8, 6), (6, 1), "cuda10-libs-on-ampere", True),
    ],
)
def test_beside_a_gpu_that_suits_the_build_one_that_does_not_is_left_out(build, bad, good, code, names_a_release):
    snapshot = machine(build, bad, good)
    advice = judge(snapshot)[code]
    assert (advice.finding.severity, advice.remedy.without_gpus) == ("warning", (0,))
    assert "GPU 0" in advice.finding.summary
    assert ("use only GPU 1" in advice.finding.fix, "install" in advice.finding.fix) == (True, names_a_release)
    assert judge(replace(snapshot, software=replace(snapshot.software, backend="jax")))[code].remedy is None
    assert severities(machine(build, bad, bad))[code] == "error"


def test_keras_3_is_not_promised_on_a_release_that_predates_it():
    assert "nor of another backend" in judge(machine(JAX, (3, 5)))["gpu-too-old-for-wheel"].finding.fix
    assert "2.10.1 is too old for Keras 3" in judge(machine(TF_2_22, (3, 5)))["gpu-too-old-for-wheel"].finding.fix


def test_a_cuda_cache_that_cannot_keep_the_kernels():
    code = "ptx-jit-missing-sass"
    unwritable = replace(machine(TF_2_22, (9, 0)), host=Host(can_write_cuda_cache=False))
    for snapshot, said in [(unwritable, "PATH"), (machine(TF_2_22, (9, 0), CUDA_CACHE_MAXSIZE="1000000"), "MAXSIZE")]:
        advice = judge(snapshot)[code]
        assert (advice.finding.severity, advice.remedy) == ("warning", None)
        assert advice.finding.fix.count(f"CUDA_CACHE_{said}") == 1
    assert severities(replace(unwritable, assumed_capability=(9, 0))) == {code: "info"}
    assert severities(machine(TF_2_22, (9, 0), CUDA_CACHE_MAXSIZE="100000000")) == {code: "info"}


def test_a_wheel_is_judged_by_its_version_too():
    snapshot = Snapshot(software=Software(builds=(TF_2_4,)), assumed_capability=(8, 6), wheel="tensorflow.whl")
    codes = {advice.finding.code for advice in judge_everything(snapshot)}
    assert codes == {"tf-2.4-ampere-gru-hang", "keras-2-unsupported", "no-gpu"}
