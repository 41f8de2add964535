"""Keeps TensorFlow off the GPUs that it should not use."""

import contextlib
import sys
from typing import Any

from surefit.compat import hooks
from surefit.compat.hooks import Function
from surefit.compat.start_up import DEFAULT_DEVICES, DEVICES_LISTED
from surefit.findings import finding
from surefit.protocol.journal import Journal


def keep_off_the_gpus(backend: str, journal: Journal) -> contextlib.ExitStack | None:
    """Hides the GPUs from a TensorFlow that only feeds another backend, and would take most of their memory.

    This acts once TensorFlow lists its devices, as listing them now would start CUDA before the script configures it.
    The script's own `set_visible_devices` comes after that, and so it wins.
    """

    def hook(original: Function) -> Function:
        def after_listing(context: Any) -> None:
            original(context)
            if context.get_visible_devices("GPU"):
                context.set_visible_devices([], "GPU")
                summary = f"TensorFlow would take the GPUs' memory from {backend}"
                seen, did = f"it is loaded, and Keras runs on {backend}", "hid the GPUs from TensorFlow"
                fix = "nothing; if TensorFlow needs a GPU here, call `tf.config.set_visible_devices` in the script"
                code = "two-frameworks-preallocate"
                journal.add(finding(code, summary, seen=seen, did=did, fix=fix, severity="info"))

        return after_listing

    # Keras imports TensorFlow wherever it is installed.
    return hooks.install({DEVICES_LISTED: hook}) if sys.modules.get("tensorflow") else None


def keep_strategies_to_one_gpu() -> contextlib.ExitStack:
    return hooks.install({DEFAULT_DEVICES: lambda original: lambda num_gpus=None: original(num_gpus)[:1]})
