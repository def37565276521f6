"""The `attnkit` command."""

import argparse
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ._bench import commands
from ._bench.suite import UsageError
from ._types import ArgumentError, DeviceError

_PICTURES = (".png", ".svg", ".pdf")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def _count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 4096):
        raise argparse.ArgumentTypeError(f"expected 1 to 4096, but got {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a finite number, 0 or more, but got {text!r}")


def _time_limit(text: str) -> float:
    if not 0 < (limit := _seconds(text)) <= 10_000:
        raise argparse.ArgumentTypeError(f"expected more than 0 and at most 10000, but got {text!r}")
    return limit


def _new_file(text: str) -> Path:
    """Tried now, and not after the run. A file that exists is left as it is."""
    try:
        if not os.path.exists(text):
            with open(text, "a"):
                os.unlink(os.path.realpath(text))
        elif not Path(text).is_fifo():  # closing a pipe would end its reader
            open(text, "a").close()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot write {text!r}: {error.strerror}") from None
    return Path(text)


def _new_picture(text: str) -> Path:
    if Path(text).suffix.lower() not in _PICTURES:
        raise argparse.ArgumentTypeError(f"expected a name that ends in {' or '.join(_PICTURES)}, but got {text!r}")
    return _new_file(text)


def _add_choices(parser: argparse.ArgumentParser, device: str, kernel_set: str) -> None:
    parser.add_argument("cases", nargs="*", metavar="CASE", help="names, or patterns such as 'mla-*' (default: all)")
    parser.add_argument("--device", help=f"cpu, cuda or cuda:N (default: {device})")
    parser.add_argument(
        "--kernel-set",
        default=kernel_set,
        metavar="SETS",
        help="best, all, or names with commas (default: %(default)s)",
    )
    parser.add_argument("--threads", type=_count, default=0, metavar="N", help="CPU threads (default: OpenMP's number)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="attnkit", description="Inspects, times and checks attnkit on this machine.")
    add = parser.add_subparsers(required=True, metavar="COMMAND").add_parser

    add("info", help="list the devices and their kernel sets").set_defaults(run=commands.info)

    bench = add("bench", help="time the operators beside their peers and the machine's ceilings")
    bench.set_defaults(run=commands.bench)
    _add_choices(bench, device="a GPU if there is one", kernel_set="best")
    bench.add_argument("--quick", action="store_true", help="a few cases, briefly")
    bench.add_argument("--list", action="store_true", help="only list the cases and their shapes")
    bench.add_argument(
        "--shape", nargs="+", action="extend", default=[], metavar="NAME=VALUE", help="change the cases' shapes"
    )
    bench.add_argument(
        "--peers", default="*", metavar="NAMES", help="none, or names with commas (default: all installed)"
    )
    bench.add_argument("--seconds", type=_seconds, help="how long to time each case on each kernel set")
    bench.add_argument("--json", type=_new_file, metavar="FILE", help="write every figure")
    bench.add_argument(
        "--roofline", type=_new_picture, metavar="FILE", help="draw a .png, .svg or .pdf; needs matplotlib"
    )

    verify = add("verify", help="check every kernel that this machine can run against the reference")
    verify.set_defaults(run=commands.verify)
    _add_choices(verify, device="every device", kernel_set="all")

    diagnose = add("diagnose", help="verify, repeat and time all on one device, and write the report for a bug")
    diagnose.set_defaults(run=commands.diagnose)
    _add_choices(diagnose, device="a GPU if there is one", kernel_set="all")
    diagnose.add_argument(
        "--out", type=Path, default="attnkit-diagnosis", metavar="FOLDER", help="for the report (default: %(default)s)"
    )
    diagnose.add_argument("--minutes", type=_time_limit, default=9, help="for all of it (default: %(default)s)")
    diagnose.add_argument(
        "--patience",
        type=_time_limit,
        default=20,
        metavar="SECONDS",
        help="after which a case counts as hung, or four times that while it is timed (default: %(default)s)",
    )

    tables = add("tables", help="print the Markdown tables of earlier runs")
    tables.set_defaults(run=commands.tables)
    tables.add_argument("reports", nargs="+", type=Path, metavar="FILE", help="from `attnkit bench --json`")
    return parser


def _complain(problem: object, status: int) -> int:
    """One line, whatever the text that it quotes holds."""
    line = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(problem))
    print(f"attnkit: {line}", file=sys.stderr)
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 if a result was wrong or a device failed, or 2 if an argument or a variable was wrong."""
    try:
        options = _parser().parse_args(arguments)
        return int(options.run(options))
    except ArgumentError as error:  # a variable of the environment; a case's own errors end up in its results
        return _complain(f"{error.argument} {error.problem}", 2)
    except (UsageError, OSError) as error:
        return _complain(error, 2)
    except DeviceError as error:
        return _complain(error, 1)
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
