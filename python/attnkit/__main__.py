"""The `attnkit` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ._bench import commands
from ._bench.suite import UsageError
from ._types import DeviceError


def _count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 4096):
        raise argparse.ArgumentTypeError(f"expected 1 to 4096, but got {text!r}")
    return int(text)


def _new_file(text: str) -> Path:
    """Checked now, and not after the run."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} must be a file in a folder that exists")
    return path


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
    parser = argparse.ArgumentParser(prog="attnkit", description="Inspects, times and checks attnkit on this machine.")
    add = parser.add_subparsers(required=True, metavar="COMMAND").add_parser

    add("info", help="list the devices and their kernel sets").set_defaults(run=commands.info)

    bench = add("bench", help="time the operators beside their peers and the machine's ceilings")
    bench.set_defaults(run=commands.bench)
    _add_choices(bench, device="a GPU if there is one", kernel_set="best")
    bench.add_argument("--quick", action="store_true", help="a few cases, briefly")
    bench.add_argument("--list", action="store_true", help="only list the cases and their shapes")
    bench.add_argument("--shape", nargs="+", default=[], metavar="NAME=VALUE", help="change the cases' shapes")
    bench.add_argument(
        "--peers", default="*", metavar="NAMES", help="none, or names with commas (default: all installed)"
    )
    bench.add_argument("--seconds", type=float, help="how long to time each case on each kernel set")
    bench.add_argument("--json", type=_new_file, metavar="FILE", help="write every figure")
    bench.add_argument("--roofline", type=_new_file, metavar="FILE", help="draw a .png or .svg; needs matplotlib")

    verify = add("verify", help="check every kernel that this machine can run against the reference")
    verify.set_defaults(run=commands.verify)
    _add_choices(verify, device="every device", kernel_set="all")

    tables = add("tables", help="print the Markdown tables of earlier runs")
    tables.set_defaults(run=commands.tables)
    tables.add_argument("reports", nargs="+", type=Path, metavar="FILE", help="from `attnkit bench --json`")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 if a result was wrong or a device failed, or 2 if the command line was."""
    options = _parser().parse_args(arguments)
    try:
        return int(options.run(options))
    except (UsageError, OSError, DeviceError) as error:
        print(f"attnkit: {error}", file=sys.stderr)
        return 1 if isinstance(error, DeviceError) else 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
