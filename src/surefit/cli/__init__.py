"""The `surefit` command: one file a subcommand."""

import click

from surefit.cli.cache import cache
from surefit.cli.doctor import doctor
from surefit.cli.explain import explain
from surefit.cli.run import run


@click.group(commands=[run, doctor, explain, cache], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="surefit")
def main() -> None:
    """Run Keras with one device's numbers on any number of devices, and fused recurrent layers."""
