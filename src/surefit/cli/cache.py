"""`surefit cache`: shows or clears the caches."""

import json
import shutil

import click


@click.command()
@click.argument("action", type=click.Choice(["show", "clear"]), default="show")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def cache(action: str, names: tuple[str, ...], as_json: bool) -> None:
    """Show or clear the caches.

    NAME is driver, jax, tensorflow, kernels or doctor. The default is all of them.
    """
    from surefit.cache import folders
    from surefit.findings import size

    known = {folder.rpartition("-")[0]: folder for folder in folders.KINDS}
    if unknown := [name for name in names if name not in known]:
        raise click.UsageError(f"there is no cache {unknown[0]!r}; choose from {', '.join(known)}")
    rows, lines = [], [f"{'cleared' if action == 'clear' else 'caches'} in {folders.cache_root()}"]
    failures = []
    for name in dict.fromkeys(names or known):
        folder, kind = folders.cache_folder(known[name]), folders.KINDS[known[name]]
        found = folders.files(folder)
        used = sum(status.st_size for status in found.values())
        if action == "clear" and folder.exists():
            try:
                for path in folder.iterdir():  # the folder itself may be a link to another disk
                    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
            except OSError as error:
                failures.append(f"can't clear {folder}: {error}")
        rows.append({"name": name, "path": str(folder), "files": len(found), "bytes": used, "limit": kind.most_bytes})
        lines.append(
            f"  {name:<11}{len(found):>6} files{used / 2**20:>9.1f} MiB of {size(kind.most_bytes):<8} {kind.holds}"
        )
    click.echo(json.dumps({"schema": 1, "findings": [], "caches": rows}, indent=2) if as_json else "\n".join(lines))
    if failures:
        raise click.ClickException("; ".join(failures))
