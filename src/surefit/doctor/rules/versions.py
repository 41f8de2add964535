"""Rules for frameworks that are missing, and releases that are known not to work together."""

from collections.abc import Iterator

from surefit.doctor.advice import Advice, Remedy
from surefit.doctor.rules.libraries import builds_in_use, loaded_cudnn
from surefit.doctor.snapshot import Snapshot
from surefit.doctor.software.facts import Release, dotted, release
from surefit.findings import Severity, finding
from surefit.protocol.settings import BACKENDS

_KERAS_3: Release = (3,)
_MIRRORED_BUGS = {
    "keras-pre-3.7-mirrored-wrong-results": (_KERAS_3, (3, 7), "gives wrong results"),
    "keras-3.7-3.9-mirrored-nan": ((3, 7), (3, 10), "can give a NaN loss"),
}
_FIRST_KERAS_WITH_CUDNN = {"jax": ((3, 14), "LSTM layers"), "torch": ((3, 15), "GRU layers")}
_RESET_STATE = "TF_CUDNN_RESET_RND_GEN_STATE"


def _tensorflow_on_gpu(snapshot: Snapshot) -> Release:
    return next((release(build.version) for build in builds_in_use(snapshot) if build.framework == "tensorflow"), ())


def missing_backend(snapshot: Snapshot) -> Iterator[Advice]:
    """The framework that Keras is set to run on isn't installed."""
    software, backend = snapshot.software, snapshot.software.backend
    installed = [name for name in BACKENDS if software.version(name)]
    if backend in BACKENDS and backend not in installed:
        is_asked_for = bool(software.variables.get("KERAS_BACKEND"))
        chosen_by = "KERAS_BACKEND" if is_asked_for else "keras.json or Keras's default"
        fix = f"run `pip install {backend}`" + (f", or set KERAS_BACKEND={installed[0]}" if installed else "")
        # Otherwise the script may well choose the installed one itself.
        severity: Severity = "error" if is_asked_for or not installed else "warning"
        summary, seen = f"the {backend} backend isn't installed", f"{chosen_by} chooses it"
        yield Advice(finding("backend-not-installed", summary, seen=seen, fix=fix, severity=severity), backend=backend)
    elif backend is None and not installed:
        summary, seen = "this interpreter has no framework", "no TensorFlow, JAX or PyTorch is on its path"
        fix = "name the script's interpreter with `--python`"
        yield Advice(finding("backend-not-installed", summary, seen=seen, fix=fix, severity="info"))


def cpu_only_backend(snapshot: Snapshot) -> Iterator[Advice]:
    """There is a GPU, and the framework that would train was built without CUDA."""
    software = snapshot.software
    if not (snapshot.gpus or snapshot.capabilities) or not software.are_builds_known:
        return
    # A CPU build beside the backend is the right way to load data.
    for name in [software.backend] if software.backend else [] if software.builds else BACKENDS:
        if name in BACKENDS and (version := software.version(name)) and name not in software.gpu_frameworks:
            seen = f"{name} {version} has no code for NVIDIA GPUs"
            yield Advice(finding("cpu-only-wheel", f"{name} would run on the CPU", seen=seen), backend=name)


def keras_2(snapshot: Snapshot) -> Iterator[Advice]:
    """Scripts would get Keras 2, which Surefit leaves as it is."""
    software = snapshot.software
    keras, tensorflow = software.version("keras"), software.version("tensorflow")
    if keras and release(keras) < _KERAS_3:
        seen = f"keras {keras}"
    elif tensorflow and not keras and release(tensorflow) < (2, 16):
        seen = f"tensorflow {tensorflow} has it built in"
    elif tensorflow and software.variables.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True"):
        seen = "TF_USE_LEGACY_KERAS makes it `tf.keras`"
    else:
        return
    yield Advice(finding("keras-2-unsupported", "Surefit's training features need Keras 3", seen=seen, severity="info"))


def mirrored_keras(snapshot: Snapshot) -> Iterator[Advice]:
    """There are several GPUs, and this Keras computes wrongly under a TensorFlow strategy."""
    software = snapshot.software
    keras, is_exposed = software.version("keras"), len(snapshot.gpus) > 1 and _tensorflow_on_gpu(snapshot)
    for code, (since, fixed, effect) in _MIRRORED_BUGS.items():
        if is_exposed and since <= release(keras) < fixed:
            summary = f"Keras {keras} {effect} under MirroredStrategy"
            seen = f"TensorFlow has {len(snapshot.gpus)} GPUs"
            yield Advice(finding(code, summary, seen=seen), backend="tensorflow")


def tensorflow_2_4_on_ampere(snapshot: Snapshot) -> Iterator[Advice]:
    """TensorFlow 2.4 was built with a CUDA that predates the RTX 30 series."""
    software = snapshot.software
    gpus = [gpu for gpu in snapshot.capabilities if gpu >= (8, 6)]
    if gpus and _tensorflow_on_gpu(snapshot)[:2] == (2, 4):
        build = software.gpu_frameworks["tensorflow"]
        if release(build.cuda) < (11, 1):
            beside = [
                f"{name} {software.packages[name]}" for name in ("cudatoolkit", "cudnn") if name in software.packages
            ]
            seen = f"it was built for CUDA 11.0, and capability {dotted(gpus[0])} came later"
            seen += f"; installed beside it: {', '.join(beside)}" if beside else ""
            summary = f"GRU layers can crawl or hang with TensorFlow {build.version} on this GPU"
            yield Advice(finding("tf-2.4-ampere-gru-hang", summary, seen=seen), backend="tensorflow")


def masked_rnn_bug(snapshot: Snapshot) -> Iterator[Advice]:
    """This cuDNN corrupts masked recurrent layers, through the calls that TensorFlow makes from 2.5 on."""
    if _tensorflow_on_gpu(snapshot) >= (2, 5):
        cudnn = loaded_cudnn(snapshot.software, snapshot.software.gpu_frameworks["tensorflow"])
        if cudnn and (8, 1) <= release(cudnn.version) < (8, 9, 2):
            summary, seen = "a masked GRU or LSTM can crash or give wrong values", f"TensorFlow would load {cudnn}"
            yield Advice(finding("cudnn-8.1-8.9.1-masked-rnn-bug", summary, seen=seen), backend="tensorflow")


def rnn_descriptor_cache_bug(snapshot: Snapshot) -> Iterator[Advice]:
    """This TensorFlow reuses a cuDNN descriptor for sequences of another length."""
    tensorflow = _tensorflow_on_gpu(snapshot)
    has_bug = (1, 14) <= tensorflow < (1, 15, 4) or (2,) <= tensorflow < (2, 4)
    if has_bug and snapshot.software.variables.get(_RESET_STATE, "").lower() not in ("1", "true"):
        summary = "a recurrent layer can crash on sequences of varying length"
        seen = f"TensorFlow {dotted(tensorflow)} predates the fix, which is in 1.15.4 and 2.4"
        found = finding("tf-rnn-descriptor-cache-bug", summary, seen=seen, severity="info")
        yield Advice(found, Remedy("turned the faulty cache off", {_RESET_STATE: "1"}), "tensorflow")


def rnn_without_cudnn(snapshot: Snapshot) -> Iterator[Advice]:
    """This Keras predates its cuDNN path for the backend."""
    keras = snapshot.software.version("keras")
    for build in builds_in_use(snapshot):
        first, layers = _FIRST_KERAS_WITH_CUDNN.get(build.framework, ((), ""))
        if _KERAS_3 <= release(keras) < first:
            summary = f"on {build.framework}, Keras {keras} runs {layers} as a slow loop"
            seen, fix = f"it hands them to cuDNN from {dotted(first)} on", "upgrade: `pip install -U keras`"
            found = finding("rnn-backend-without-cudnn", summary, seen=seen, fix=fix, severity="info")
            yield Advice(found, backend=build.framework)


def tensorflow_beside_the_backend(snapshot: Snapshot) -> Iterator[Advice]:
    """TensorFlow would take GPU memory from another backend, though it only loads data."""
    software, backend = snapshot.software, snapshot.software.backend
    if backend != "tensorflow" and backend in software.gpu_frameworks and _tensorflow_on_gpu(snapshot):
        # Keras 3 turns TensorFlow's memory growth on for other backends, so only the order of imports can bring it on.
        summary = f"TensorFlow can take the GPU's memory from {backend}"
        seen = "both are GPU builds; it happens if TensorFlow starts before Keras is imported"
        yield Advice(finding("two-frameworks-preallocate", summary, seen=seen, severity="info"), backend=backend)


RULES = (
    missing_backend,
    cpu_only_backend,
    keras_2,
    mirrored_keras,
    tensorflow_2_4_on_ampere,
    masked_rnn_bug,
    rnn_descriptor_cache_bug,
    rnn_without_cudnn,
    tensorflow_beside_the_backend,
)
