"""The packages whose behaviour Surefit knows. Any other code counts as the script's, which may itself be installed."""

import sys

_FRAMEWORKS = "keras", "tensorflow", "jax", "jaxlib", "torch", "numpy", "scipy", "ml_dtypes", "optree", "absl"
_KNOWN = frozenset({"surefit", *_FRAMEWORKS, *sys.stdlib_module_names})


def is_known_module(name: object) -> bool:
    """Whether the module of this name is part of Python, Surefit, a framework or a library that those are built on."""
    return str(name).partition(".")[0] in _KNOWN
