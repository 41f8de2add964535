"""A stall, as a finding and as a record for the report."""

from collections.abc import Sequence
from typing import Any

from surefit.findings import Finding, finding, plain
from surefit.protocol.journal import Journal, say
from surefit.watchdog.pulse import Pulse
from surefit.watchdog.stacks import DATA_OR_A_LAYER, waiting_for
from surefit.watchdog.stall_detector import Verdict

ON_THE_DEVICES = ("a device", "a collective", "a device or a collective")
_FIXES = {
    "data": "find the input pipeline's thread in the stacks; a generator or a worker is blocked or has died",
    DATA_OR_A_LAYER: "find the function in the stacks, above `script_ops.py`",
    "a callback": "find the callback in the stacks; if it is meant to take this long, raise `--stall-after`",
    "the compiler": "`surefit doctor` shows whether this build must be compiled for the GPU",
    **dict.fromkeys(ON_THE_DEVICES, "run `surefit doctor`, and `sudo dmesg | surefit explain -`; try one GPU"),
}
_CAUSES_ON_ONE_GPU = ("gpu-fell-off-bus", "cudnn-8.1-8.9.1-masked-rnn-bug")
_CAUSES_ON_SEVERAL = ("iommu-acs-breaks-p2p", "driver-p2p-bug", "uneven-steps-across-workers")


def place(pulse: Pulse) -> dict[str, Any]:
    return {"phase": pulse.phase, "epoch": pulse.epoch or None, "step": pulse.batch or None}


def say_stacks(stacks: str) -> None:
    indented = (" " * (len(line) - len(line.lstrip())) + plain(line) for line in stacks.splitlines() if line)
    say("\n".join(f"surefit:   {line}" for line in indented) or "surefit:   no stacks came out")


def report_stall(
    verdict: Verdict,
    seconds: float,
    pulse: Pulse,
    stacks: str,
    journal: Journal,
    gpus: Sequence[str] = (),
    did: str = "",
    has_failed: bool = False,
) -> None:
    waits, is_on_gpus = waiting_for(stacks, pulse.caller), any(name.startswith("gpu") for name in journal.devices)
    are_several = len(journal.devices) > 1
    if waits == "a device" and are_several:  # Python can't see which part of a step is stuck
        waits = "a device or a collective"
    seen = [f"it waits for {waits}" if waits else "it waits for none of Keras's work", *gpus]
    if waits in ON_THE_DEVICES and is_on_gpus:
        seen.append("that fits " + ", ".join(_CAUSES_ON_SEVERAL * are_several + _CAUSES_ON_ONE_GPU))
    where, fix = pulse.where(), _FIXES.get(waits or "", "")
    if has_failed:
        where = "since the script raised an error"
        fix = fix or "mend the error; the stacks show the thread or the exit handler that keeps the process alive"
    journal.add_event(_finding(verdict, f"for {seconds:.0f} s {where}", "\n".join(seen), did, fix))
    say_stacks(stacks)
    if verdict == "stalled":
        journal.stalls.append({**place(pulse), "seconds": seconds, "waiting_for": waits, "stacks": stacks})


def _finding(verdict: Verdict, when: str, seen: str, did: str, fix: str) -> Finding:
    if verdict == "stalled":
        return finding("run-stalled", f"no progress {when}", seen=seen, did=did, fix=fix)
    return finding("run-overdue", f"no step or output {when}", seen=seen)
