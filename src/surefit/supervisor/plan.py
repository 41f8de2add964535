"""From what the user asked for to the command and environment of the script's process."""

import dataclasses
import os
import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from surefit.doctor.advice import Advice
from surefit.doctor.hardware import nvml, visibility
from surefit.doctor.machine import Driver
from surefit.findings import Finding, RefusalError, describe_error, finding, plural
from surefit.protocol.backends import require_backend
from surefit.protocol.journal import Journal
from surefit.protocol.settings import SETTINGS_VARIABLE, Settings
from surefit.supervisor import driver_cache
from surefit.supervisor.interpreter import Interpreter, examine_interpreter

_BOOTSTRAP = Path(__file__).parent.parent / "bootstrap"


@dataclass(frozen=True)
class LaunchPlan:
    command: list[str]
    environment: dict[str, str]
    settings: Settings
    findings: list[Finding]
    interpreter: Interpreter

    def with_settings(self, settings: Settings) -> "LaunchPlan":
        environment = {**self.environment, SETTINGS_VARIABLE: settings.to_json()}
        return dataclasses.replace(self, settings=settings, environment=environment)

    def environment_without_bootstrap(self) -> dict[str, str]:
        environment = {name: value for name, value in self.environment.items() if name != SETTINGS_VARIABLE}
        if users_path := environment.pop("PYTHONPATH").partition(os.pathsep)[2]:
            environment["PYTHONPATH"] = users_path
        return environment


def is_read_only_once(script: str) -> bool:
    try:
        return script == "-" or stat.S_IFMT(os.stat(script).st_mode) not in (stat.S_IFREG, stat.S_IFDIR)  # noqa: PTH116
    except (OSError, ValueError):  # the plan says that it is missing
        return False


def plan_launch(
    arguments: Sequence[str],
    settings: Settings,
    inherited: Mapping[str, str],
    journal: Journal,
    learnt: Sequence[Advice] = (),
) -> LaunchPlan:
    """`arguments` are what would follow `python`. The interpreter runs them itself, so nothing about them differs."""
    script = arguments[0]
    if script not in ("-m", "-") and not os.path.exists(script):  # noqa: PTH110 (Path.exists raises on odd names)
        raise RefusalError(finding("script-not-found", f"there is no script {script!r}", seen=f"run in {Path.cwd()}"))
    interpreter = examine_interpreter(settings.python, inherited)
    environment, findings = dict(inherited), interpreter.findings()
    if settings.python is None:
        require_backend(settings.backend)
    else:
        settings = dataclasses.replace(settings, python=interpreter.executable, has_runtime=interpreter.has_runtime)
    if settings.backend:
        environment["KERAS_BACKEND"] = settings.backend
    if "cache" not in settings.off:
        findings += driver_cache.turn_on(environment)
    if settings.cpu_devices:
        environment[visibility.VARIABLE] = ""
        settings = dataclasses.replace(settings, gpu_kind="none")
    else:
        driver = nvml.collect_driver()
        settings = _choose_gpus(driver, settings, environment)
        if "doctor" not in settings.off:
            settings, told = _ask_the_doctor(driver, settings, environment, journal, learnt)
            findings += told
        count, kind = len(visibility.visible_ids(driver, environment)), driver_cache.gpu_kind(driver)
        settings = dataclasses.replace(settings, expected_gpus=count, gpu_kind=kind)
    if len(settings.expected_devices()) > 1 and interpreter.unsupported_keras():  # the script's process says why
        settings = dataclasses.replace(settings, off=(*settings.off, "parallel"))

    environment[SETTINGS_VARIABLE] = settings.to_json()
    environment["PYTHONPATH"] = os.pathsep.join([str(_BOOTSTRAP), *filter(None, [inherited.get("PYTHONPATH")])])
    return LaunchPlan([interpreter.executable, *arguments], environment, settings, findings, interpreter)


def _choose_gpus(driver: Driver, settings: Settings, environment: dict[str, str]) -> Settings:
    """Hide the GPUs that weren't chosen, so that the framework takes no memory on them."""
    if settings.gpus is None:
        return settings
    visible, inherited = visibility.visible_ids(driver, environment), environment.get(visibility.VARIABLE)
    if max(settings.gpus) >= len(visible):
        listed = (
            f"no NVIDIA driver answers ({driver.error})" if driver.error else f"the driver lists {len(driver.gpus)}"
        )
        hiding = "" if inherited is None else f", and {visibility.VARIABLE} is {inherited!r}"
        seen = f"{plural(len(visible), 'GPU')} visible, numbered from 0: {listed}{hiding}"
        raise RefusalError(finding("unknown-device", f"there is no GPU {max(settings.gpus)}", seen=seen))
    if inherited is None:
        environment.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # the numbers that nvidia-smi shows
    chosen = environment[visibility.VARIABLE] = ",".join(visible[index] for index in settings.gpus)
    return dataclasses.replace(settings, gpus=None, visible_gpus=chosen)


def _ask_the_doctor(
    driver: Driver, settings: Settings, environment: dict[str, str], journal: Journal, learnt: Sequence[Advice]
) -> tuple[Settings, list[Finding]]:
    try:
        from surefit.supervisor.environment_fixes import consult  # `--help` and `--cpu-devices` needn't load the rules

        treatment = consult(driver, settings, environment, journal, learnt)
    except Exception as error:
        did = "starting the script without the doctor's fixes"
        return settings, [finding("check-crashed", "couldn't check this machine", seen=describe_error(error), did=did)]
    environment.update(treatment.environment)
    return dataclasses.replace(settings, diagnosis=treatment.diagnosis, warm_ups=treatment.warm_ups), treatment.findings
