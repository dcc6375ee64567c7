"""The `jaxserve` command. Commands import what they need when they run, so that `--help` is quick."""


def main() -> None:
    from jaxserve.cli.app import run

    run()
