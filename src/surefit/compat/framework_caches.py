"""Private names around the compilation caches of JAX and TensorFlow."""

from surefit.compat.hooks import Target

JAX_CACHE = Target("jax._src.compilation_cache", "_get_cache", "backend")
JAX_AUTOTUNING_FOLDER = "xla_gpu_per_fusion_autotune_cache_dir"
"""The folder, inside the compilation cache, in which JAX has XLA keep its autotuning."""

TENSORFLOW_LISTS_DEVICES = Target("tensorflow.python.eager.context:Context", "_initialize_physical_devices")
"""The method that lists the devices. TensorFlow reads TF_XLA_FLAGS once, when this first runs."""


def is_deterministic() -> bool:
    """Whether the script has asked TensorFlow for deterministic operations."""
    return bool(Target("tensorflow.python.framework.config", "is_op_determinism_enabled").find()())
