"""What to say when an optional package is not installed."""


class MissingExtraError(ImportError, ValueError):
    """An ImportError to code that probes for the extra, and bad input to everything else."""


def missing_extra(package: str, extra: str) -> MissingExtraError:
    return MissingExtraError(
        f"this needs {package}, which is not installed. In your checkout of reweigh, run: "
        f'pip install ".[{extra}]"'
    )
