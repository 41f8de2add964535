"""Takes the stacks of this process's threads.

The bootstrap loads this file by its path, even where Surefit can't be imported. So it uses the standard library only,
in syntax that Python 3.6 reads.
"""

import _thread
import gc
import sys

_MOST_FRAMES = 100


def frames_by_thread() -> "dict[int, list[tuple[str, int, str]]]":
    """The other threads' frames, each from the innermost outward. The oldest thread comes last."""
    was_collecting = gc.isenabled()
    gc.disable()  # a collection within this call can deadlock some releases of Python 3.11
    try:
        innermost = sys._current_frames()
    finally:
        if was_collecting:
            gc.enable()
    del innermost[_thread.get_ident()]  # it is this frame, and the cycle would keep the script's variables alive
    threads = {}
    for thread, frame in innermost.items():
        threads[thread] = [(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)]
        while frame.f_back:
            frame = frame.f_back
            threads[thread].append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
    return threads


def other_threads_stacks() -> str:
    """The stacks in faulthandler's format. That itself stops after 100 threads, and so before the main one."""
    return "\n".join(
        f"Thread 0x{thread:016x} (most recent call first):\n"
        + "".join(f'  File "{file}", line {line} in {name}\n' for file, line, name in frames[:_MOST_FRAMES])
        for thread, frames in frames_by_thread().items()
    )
