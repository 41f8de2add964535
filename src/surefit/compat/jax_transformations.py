"""Tells which of JAX's transformations enclose the running code, by the private names of their frames.

JAX's own stack of traces wouldn't do: it starts anew within each `jit`, `scan` and `checkpoint`.
"""

import collections
import sys
import traceback


def beyond_one_gradient() -> str | None:
    """Names an enclosing transformation, other than a single derivative in reverse mode. None if there is none."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    calls = collections.Counter(one.f_code.co_name for one in frames if one.f_globals.get("__name__") == "jax._src.api")
    if calls["vmap_f"]:
        return "`vmap`"
    if calls["_jvp"] or calls["linearize"]:
        return "a forward-mode derivative"
    return "a second derivative" if max(calls["vjp"], calls["_vjp"]) > 1 else None
