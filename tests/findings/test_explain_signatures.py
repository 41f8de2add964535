"""Every signature against its samples, and the rules that settle between causes."""

import io

import pytest
from support import ROOT

from surefit.findings import CATALOGUE
from surefit.findings.logs.explanation import explain_log
from surefit.findings.logs.scanning import scan
from surefit.findings.logs.signature import clues, patterns, signatures

READINGS = [reading for signature in signatures() for reading in signature.readings]
WRITTEN = [signature for signature in signatures() if signature.readings[-1].samples]
TOPICS = {path.stem for path in (ROOT / "src/surefit/findings/logs/signatures").iterdir()}
PRINT_NOTHING = {
    "driver-p2p-bug",
    "power-supply-too-weak",
    "windows-gpu-scheduling-freeze",
    "keras-pre-3.7-mirrored-wrong-results",
    "rnn-backend-without-cudnn",
}
NO_HANDLE = "E cuda_dnn.cc:336] Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR"
NO_MEMORY = ["preallocation-starves-libraries", "gpu-memory-held-by-other-process", "two-frameworks-preallocate"]


def explain(*lines):
    return explain_log(io.BytesIO("\n".join(lines).encode()))


def codes(*lines):
    return [found.code for found in explain(*lines).findings]


@pytest.mark.parametrize("signature", WRITTEN, ids=lambda signature: signature.patterns[0][:40])
def test_each_sample_is_read_as_its_signature_says(signature):
    for reading in signature.readings:
        assert reading.samples
        for sample in reading.samples:
            explanation = explain(sample)
            assert [found.code for found in explanation.findings] == list(reading.causes), sample
            notes = [lines.summary for lines in explanation.unexplained]
            if reading.severity:
                assert {found.severity for found in explanation.findings} == {reading.severity}, sample
            if not reading.causes:
                assert reading.note in notes if reading.note else not notes, sample


def test_each_pattern_has_a_sample():
    samples = "\n".join(sample for reading in READINGS for sample in reading.samples)
    matched = scan(io.BytesIO(samples.encode()), patterns()).quotes
    assert [pattern for signature in WRITTEN for pattern in signature.patterns if pattern not in matched] == []


def test_each_reported_cause_has_a_signature_unless_it_prints_nothing():
    named = {code for reading in READINGS if reading.samples for code in reading.causes}
    assert {code for code, cause in CATALOGUE.items() if cause.topic in TOPICS} - named == PRINT_NOTHING


def test_signatures_name_only_what_exists():
    assert {code for reading in READINGS for code in (*reading.causes, *reading.also)} <= set(CATALOGUE)
    assert {clue for reading in READINGS for clue in (*reading.when, *reading.unless, *reading.then)} == set(clues())
    assert [reading for reading in READINGS if set(reading.causes) & set(reading.also)] == []


def test_the_gravest_cause_comes_first_and_noise_last():
    assert codes(
        "TF-TRT Warning: Could not find TensorRT",
        "Layer lstm will not use cuDNN kernels since it doesn't meet the criteria.",
        NO_HANDLE,
        "NVRM: GPU 0000:01:00.0: GPU has fallen off the bus.",
        "NCCL WARN Error while creating shared memory segment /dev/shm/nccl-a",
    ) == ["gpu-fell-off-bus", "dev-shm-too-small", *NO_MEMORY, "rnn-not-cudnn-eligible", "harmless-tensorrt-missing"]


def test_a_line_that_fits_several_causes_says_so():
    first = explain(NO_HANDLE).findings[0]
    assert first.summary.startswith("perhaps ")
    assert first.summary.endswith("fits several causes: also " + ", ".join(NO_MEMORY[1:]) + ")")


def test_a_more_exact_line_settles_one_that_fits_several_causes():
    (found,) = explain(NO_HANDLE, "cuDevicePrimaryCtxRetain: CUDA_ERROR_OUT_OF_MEMORY").findings
    assert found.code == "gpu-memory-held-by-other-process"
    assert "perhaps" not in found.summary
    assert found.evidence.startswith(f"line 1: {NO_HANDLE}\nline 2: ")


def test_a_consequence_is_quoted_under_its_cause():
    old_cudnn = "Loaded runtime CuDNN library: 8.1.0 but source was compiled with: 8.6.0."
    explanation = explain(old_cudnn, "UNIMPLEMENTED: DNN library is not found.")
    assert [found.code for found in explanation.findings] == ["cudnn-older-than-build", "nvidia-wheels-conflict"]
    assert "line 2: UNIMPLEMENTED" in explanation.findings[0].evidence


def test_a_failed_product_is_put_down_to_what_failed_before_it():
    product = "InternalError: Blas GEMM launch failed : a.shape=(8, 8)"
    assert codes("failed to create cublas handle: CUBLAS_STATUS_ALLOC_FAILED", product) == NO_MEMORY
    assert codes("failed to run cuBLAS routine: CUBLAS_STATUS_EXECUTION_FAILED", product) == ["cuda10-libs-on-ampere"]


def test_the_clue_that_settles_a_line_is_quoted_with_it():
    (found,) = explain("Using MirroredStrategy", "", "slice index 0 of dimension 0 out of bounds").findings
    assert found.evidence == "line 1: Using MirroredStrategy\nline 3: slice index 0 of dimension 0 out of bounds"


def test_an_unknown_error_is_not_hidden_by_harmless_noise():
    explanation = explain("TF-TRT Warning: Could not find TensorRT", "KeyError: 'label'")
    assert [lines.evidence for lines in explanation.unexplained] == ["line 2: KeyError: 'label'"]


def test_training_excuses_only_what_came_before_it():
    step, missing = "9/9 - 1s - 4ms/step - loss: 0.3", "Couldn't invoke ptxas --version"
    padding = ["." * 99] * 25_000  # more than two blocks
    assert explain(*[step] * 9, missing, *padding, step, *padding).findings[0].severity == "info"
    assert explain(step, *padding, missing).findings[0].severity != "info"
    assert explain(missing, step, missing).findings[0].severity != "info"


def test_output_that_is_flushed_after_a_crash_is_not_training_that_went_on():
    assert codes("Traceback (most recent call last):", NO_HANDLE, "step 40 loss: 0.31") == NO_MEMORY


def test_an_iommu_fault_is_judged_by_the_device_at_its_address():
    fault = "DMAR: [DMA Write] Request device [{}:00.0] fault addr fffe0000".format
    boot = [f"nvme nvme{n}: pci function 0000:0{n}:00.0" for n in range(1, 9)]
    assert codes(*boot, fault("08")) == []
    (found,) = explain(*boot, *[fault("08")] * 9, fault("b3")).findings
    assert (found.code, found.evidence) == ("iommu-acs-breaks-p2p", f"line 18: {fault('b3')}")


def test_surefits_own_findings_keep_their_severity():
    (found,) = explain("error[rnn-not-fused]: gru doesn't run on a fused kernel").findings
    assert (found.code, found.severity) == ("rnn-not-fused", "error")


@pytest.mark.parametrize(
    "line",
    [
        "I cuda_diagnostics.cc:310] kernel version seems to match DSO: 535.129.3",
        "W dso_loader.cc:64] Could not load dynamic library 'libcudart.so.11.0'; dlerror: libcudart.so.11.0",
        "I cudart_stub.cc:28] Could not find cuda drivers on your machine, GPU will not be used.",
        "W cpu_allocator_impl.cc:83] Allocation of 188160000 exceeds 10% of free system memory.",
        "Layer lstm will use cuDNN kernels when running on GPU.",
        "The NVIDIA driver's CUDA version is 12.2 which is older than the ptxas CUDA version (12.3.107).",
        "ptxas warning : Registers are spilled to local memory in function 'gemm_fusion_dot', 8 bytes spill stores",
        "NCCL INFO Call to connect returned Connection refused, retrying",
        "NOTE: The SHMEM allocation limit is set to the default of 64MB.",
        "| GPU  Name   Persistence-M | Bus-Id   Disp.A | Volatile Uncorr. ECC |",
        "DMAR: IOMMU enabled",
        "gpu1 ecc_uncorrectable=0",
        "Uncorrectable ECC error count: 0",
        "Volatile uncorrectable ECC errors: 0",
        "0 oom-kill events, oom_kill 0",
        "logging system not yet initialized",
        "gpustat 1.1 requires nvidia-ml-py>=12, but you have nvidia-ml-py 11.5 which is incompatible.",
        "NCCL INFO socketPollConnect: connect to 10.0.0.2<4021> returned Connection refused, retrying (1/34)",
        '"OOMKilled": false, "ExitCode": 0',
        "episode 12: Killed 3 enemies",
        "137/137 - 1s - 4ms/step - loss: 0.137 - nan_count: 0 - mean_absolute_error: 0.2",
    ],
)
def test_a_healthy_line_that_resembles_a_fault_is_passed_over(line):
    explanation = explain(line)
    assert (explanation.findings, explanation.unexplained) == ([], [])
