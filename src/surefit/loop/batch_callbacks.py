"""Which callbacks have to see every step."""

from typing import Any

import keras

from surefit.compat import keras_loop


def batch_callbacks(callbacks: Any, phase: str) -> list[str]:
    """The names of those in a `CallbackList` that watch the single batches of `phase`."""
    if type(callbacks) is not keras.callbacks.CallbackList:
        return [type(callbacks).__name__]
    prefixes = ["on_train_batch", "on_batch"] if phase == "train" else [f"on_{phase}_batch"]
    methods = [f"{prefix}_{edge}" for prefix in prefixes for edge in ("begin", "end")]
    return [
        type(callback).__name__
        for callback in callbacks.callbacks
        if not all(_is_idle(callback, hook) for hook in methods)
    ]


def _is_idle(callback: Any, hook: str) -> bool:
    function = getattr(getattr(callback, hook, None), "__func__", None)
    return function is getattr(keras.callbacks.Callback, hook) or any(
        isinstance(callback, kind) and function is getattr(kind, hook) and acts_once_an_epoch(callback)
        for kind, acts_once_an_epoch in _KERAS_OWN.items()
    )


def _saves_once_an_epoch(callback: Any) -> bool:
    return bool(callback.save_freq == "epoch")


_KERAS_OWN = {
    keras.callbacks.ProgbarLogger: lambda bar: True,  # it shows whichever step it is told of
    keras.callbacks.TensorBoard: lambda board: board.update_freq == "epoch" and not keras_loop.profiles_batches(board),
    **{
        getattr(keras.callbacks, name): _saves_once_an_epoch
        for name in ("ModelCheckpoint", "BackupAndRestore", "OrbaxCheckpoint")
        if hasattr(keras.callbacks, name)
    },
}
