"""The errors that the demo shows without a traceback."""


class DemoError(Exception):
    """Something that the user can put right. The text says how."""


class BadFileError(DemoError):
    def __init__(self, problem: str, fix: str, line: int | None = None) -> None:
        super().__init__(f"{'' if line is None else f'line {line}: '}{problem}. {fix}.")


def shown(value: str) -> str:
    """`value` in quotes, cut short enough for a message."""
    return repr(value if len(value) <= 80 else value[:77] + "...")
