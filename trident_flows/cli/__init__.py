"""The `trident` command."""

import io
import os
import sys


def main() -> None:
    from trident_flows.cli.app import app
    from trident_flows.model.errors import TridentError

    if isinstance(sys.stdout, io.TextIOWrapper):  # A name must print in any locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except TridentError as error:
        print(f"trident: {error}", file=sys.stderr)
        sys.exit(1)
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
