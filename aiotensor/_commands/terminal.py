"""Text for a terminal.

A peer's names and an exception's message may hold escape sequences, or Rich's markup. Whatever is
printed through here is shown as it is, and never acts on the terminal.
"""

import re

from rich.console import Console
from rich.table import Table
from rich.text import Text

# The library's messages name its arguments, which the command line spells otherwise.
_SPELLINGS = {
    r"pass an ssl\.SSLContext as ssl=": "give TLS files (see --help)",
    r"ssl=False": "--no-tls",
    r"check ssl=": "check --cert, --key and --ca",
    r"(pass )?secret= or ": "",
}


def printable(text: str) -> str:
    """`text`, with control and direction characters shown as escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def one_line(message: str) -> str:
    for pattern, spelling in _SPELLINGS.items():
        message = re.sub(pattern, spelling, message)
    return printable(" ".join(message.split()))


def show(headers: list[str], rows: list[list[str | Text]], justify: str = "left") -> None:
    """Print a table in which no string is taken for markup. `justify` is for all but column 0."""
    table = Table(box=None, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(header, overflow="fold", justify=justify if index else "left")  # type: ignore[arg-type]
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(cell)) for cell in row))
    Console().print(table)
