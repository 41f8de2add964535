"""Private names with which TensorFlow reaches its own XLA."""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from surefit.compat.hooks import MovedError, Target

CALL_MODULE_OP = "XlaCallModule"
_CALL_MODULE = Target("tensorflow.compiler.tf2xla.ops.gen_xla_ops", "xla_call_module")
_MODULE_VERSION = 9
_GET_FFI_API = "_ZN3xla3ffi12GetXlaFfiApiEv"  # xla::ffi::GetXlaFfiApi()


def ffi_api() -> int:
    """The address of TensorFlow's XLA_FFI_Api."""
    try:
        get_api = ctypes.CDLL(str(Path(tf.__file__).with_name("libtensorflow_cc.so.2")))[_GET_FFI_API]
    except (OSError, AttributeError) as error:
        raise MovedError(f"TensorFlow {tf.__version__} doesn't offer XLA's FFI: {error}") from None
    get_api.restype = ctypes.c_void_p
    return int(get_api())


def call_module(
    module: str, platform: str, operands: Sequence[Any], shapes: Sequence[Any], dtypes: Sequence[str]
) -> list[Any]:
    call = _CALL_MODULE.find()
    return list(call(operands, _MODULE_VERSION, module, Sout=shapes, Tout=dtypes, platforms=[platform]))
