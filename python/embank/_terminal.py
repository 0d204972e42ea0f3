"""What the commands that are written in Python share: messages, and the handling of signals."""

import signal
import sys

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def printable(text: str) -> str:
    """Escapes control characters, so that a name from a file cannot steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def complain(text: str) -> None:
    print(f"embank: {printable(text)}", file=sys.stderr)


def unwind_on_signals() -> None:
    """Makes a signal raise SystemExit, so that `finally` blocks remove what the command made."""
    for number in STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
