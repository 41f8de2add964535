"""Warns, after a run that ended well, if Surefit or one of its options had nothing to act on."""

from surefit.findings import finding
from surefit.protocol.journal import Journal
from surefit.protocol.settings import Settings

_CODE = "nothing-to-act-on"
# Each of these has already said why Surefit does nothing, or keeps to one device.
_SAYS_WHY_IDLE = {
    "backend-not-accelerated",
    "interpreter-without-surefit",
    "internal-error",
    "keras-2-unsupported",
    "keras-hook-moved",
    "own-training-loop",
    "script-starts-its-own-job",
}
_SAYS_WHY_ON_ONE_DEVICE = {"call-not-shared", "distribution-left-alone", "layer-runs-whole", "step-on-one-device"}


def warn_if_idle(settings: Settings, journal: Journal) -> None:
    told, called = {found.code for found in journal.findings}, journal.methods_called
    lacks_checkpoints = bool(settings.checkpoint_dir) and "fit" not in (called or ())
    if told & _SAYS_WHY_IDLE and not (lacks_checkpoints and "own-training-loop" not in told):
        return
    if not called:
        _warn_of_no_call(settings, journal)
        return
    if lacks_checkpoints:
        seen = f"only `fit` is checkpointed, and the script's own process called {', '.join(sorted(called))}"
        journal.add(finding(_CODE, "`--checkpoint-dir` got no checkpoint", seen=seen))
    idle = [usage.device for usage in journal.device_usage() if usage.rows == 0]
    if idle and len(idle) >= len(journal.devices) - 1 > 0 and not told & _SAYS_WHY_ON_ONE_DEVICE:
        seen, fix = "no step had rows for a second device", "use larger batches, or one device"
        journal.add(finding(_CODE, f"nothing was computed on {', '.join(idle)}", seen=seen, fix=fix))


def _warn_of_no_call(settings: Settings, journal: Journal) -> None:
    unused = {
        "`--checkpoint-dir` got no checkpoint": settings.checkpoint_dir,
        "`--restarts` had no progress to watch or resume": settings.restarts and not journal.restarts,
        f"no batch was shared among the {len(journal.devices)} devices": len(journal.devices) > 1,
    }
    effects = [effect for effect, applies in unused.items() if applies]
    if not effects and any(layer.path == "fused" for layer in journal.layers.values()):
        return
    missed = "imported Keras" if journal.methods_called is None else "called `fit`, `evaluate` or `predict`"
    seen = "\n".join([*effects, "any training in its subprocesses, or in a loop of its own, ran without Surefit"])
    journal.add(finding(_CODE, f"Surefit had no step to act on: the script's own process never {missed}", seen=seen))
