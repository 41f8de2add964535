"""`surefit doctor`: takes or loads a snapshot, and prints what the rules find in it."""

import dataclasses
import re
import sys
from pathlib import Path
from typing import Literal

import click

from surefit.findings import plain

_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _capability(context: click.Context, option: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if match := re.fullmatch(r"([1-9][0-9]?)\.([0-9])", text.strip()) or re.fullmatch(r"sm_([1-9][0-9]?)([0-9])", text):
        return int(match[1]), int(match[2])
    raise click.BadParameter(
        f"expected a compute capability, such as 8.6; got {text!r}. "
        "`nvidia-smi --query-gpu=compute_cap --format=csv` shows a GPU's."
    )


def _new_file(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    if path and path.suffix in (".py", ".whl"):  # the snapshot's own name was forgotten
        raise click.BadParameter(f"{path} is not the name of a JSON file")
    return path


@click.command()
@click.option("--python", metavar="PATH", help="Examine this interpreter's packages. It needs no Surefit.")
@click.option("--wheel", type=_EXISTING_FILE, help="Judge this wheel's GPU code, and no installed package.")
@click.option("--gpu", metavar="8.6", callback=_capability, help="Judge builds for this compute capability.")
@click.option(
    "--probes",
    type=click.Choice(["none", "safe", "all"]),
    default="safe",
    help="Live tests of the GPUs. `all` also tries pairs that could freeze the host. Default: safe.",
)
@click.option(
    "--save",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=_new_file,
    help="Also write a snapshot, without private paths, names or tokens.",
)
@click.option("--from", "saved", type=_EXISTING_FILE, help="Judge a saved snapshot, and not this machine.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("-v", "--verbose", is_flag=True, help="Also show what is in order.")
def doctor(
    python: str | None,
    wheel: Path | None,
    gpu: tuple[int, int] | None,
    probes: Literal["none", "safe", "all"],
    save: Path | None,
    saved: Path | None,
    as_json: bool,
    verbose: bool,
) -> None:
    """Find what would go wrong on this machine, before a run.

    It changes nothing, and exits with 1 if it found an error.
    """
    from surefit.cache import DOCTOR, Cache, cache_folder
    from surefit.doctor import examine, overview, stored
    from surefit.doctor.judge import judge
    from surefit.protocol.journal import Journal

    if sum(source is not None for source in (python, wheel, saved)) > 1 or (save and saved):
        raise click.UsageError("choose one of --python, --wheel and --from; --save doesn't go with --from")
    try:
        if saved:
            snapshot = stored.load(saved)
        elif wheel:
            snapshot = examine.wheel_snapshot(wheel)
        else:
            cache = Cache(cache_folder(DOCTOR), Journal(None, []))
            snapshot = examine.full_snapshot(python or sys.executable, probes, cache)
        snapshot = dataclasses.replace(snapshot, assumed_capability=gpu or snapshot.assumed_capability)
        if save:
            save.parent.mkdir(parents=True, exist_ok=True)
            stored.save(snapshot, save)
    except (ValueError, OSError) as error:
        raise click.UsageError(plain(str(error))) from None
    findings = [advice.finding for advice in judge(snapshot)]
    click.echo(overview.as_json(snapshot, findings) if as_json else overview.as_text(snapshot, findings, verbose))
    sys.exit(any(found.severity == "error" for found in findings))
