"""Everything that the command prints. A table's text may hold control characters, which a terminal would obey."""

import re
import sys

# But for tabs and line feeds. The last two ranges reverse the direction of writing.
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str) -> str:
    return CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def say(*lines: str) -> None:
    for line in lines:
        print(escaped(line), flush=True)


def warn(*lines: str) -> None:
    for line in lines:
        print(escaped(line), file=sys.stderr, flush=True)


def put(data: str) -> None:
    """Data stay as they are, unless a terminal is to show them."""
    sys.stdout.write(escaped(data) if sys.stdout.isatty() else data)
