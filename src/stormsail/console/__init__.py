"""The `stormsail` command and the dashboard. Both read and act through `desk` and `fleet_desk`."""

import gc
import sys


def main() -> None:
    from stormsail.console.cli import main

    try:
        main()
    finally:
        # The last collection is a tenth of a short command's time, and only an application could need it.
        if "stormsail.console.loading" not in sys.modules:
            gc.freeze()
