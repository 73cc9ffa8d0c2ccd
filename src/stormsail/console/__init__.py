"""The `stormsail` command and the dashboard. Both read and act through `desk.Desk`."""


def main() -> None:
    from stormsail.console.cli import main

    main()
