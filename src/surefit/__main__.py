"""The `surefit` command."""

import gc


def main() -> None:
    """Runs the command, with the collector kept from the imports and the exit, where it would only delay."""
    gc.set_threshold(100_000)
    from surefit import cli

    try:
        cli.main(prog_name="surefit")
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
