"""Run it with scripts/demo, or as `python -m matrix_factorisation` with examples/ on the path."""

import argparse
import io
import signal
import sys

from matrix_factorisation.errors import DemoError
from matrix_factorisation.options import parse_options


def main() -> int:
    options = parse_options()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A title may not fit the locale.
    # These would otherwise end the process without unwinding, and leave the nodes running.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        _run(options)
    except DemoError as error:
        print(f"demo: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("demo: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0


def _run(options: argparse.Namespace) -> None:
    # Imports wait until they are needed: torch takes seconds, and a bad file should not wait.
    from matrix_factorisation.ratings import CREDIT, WELL_KNOWN_FILM, load_movielens
    from matrix_factorisation.ratings_file import read_ratings

    if options.data is None:
        ratings, source, favourite = load_movielens(), CREDIT, WELL_KNOWN_FILM
    else:
        ratings, how = read_ratings(
            options.data, options.columns, options.decimal, options.encoding
        )
        source, favourite = f"{options.data}, {how}", None
    print(f"Data: {source}\n{ratings.summary()}", flush=True)

    from matrix_factorisation.demo import run_demo

    run_demo(ratings, favourite, options)


if __name__ == "__main__":
    sys.exit(main())
