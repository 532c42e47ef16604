"""Train a mean-field network on a table, and predict with it."""

import argparse
import importlib
import io
import os
import sys
import warnings
from pathlib import Path

from pdajax import ConvergenceWarning, __version__
from pdajax._cli.interrupt import exit_on_signal
from pdajax._cli.terminal import warn


def _file_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sep", help="the character between a CSV's columns, or 'tab'; found by default")
    parser.add_argument("--decimal", help="the decimal mark, '.' or ','; found by default")
    parser.add_argument("--date-order", metavar="ORDER", help="dmy, mdy or ymd, for dates such as 01/02/2024")
    parser.add_argument("--missing", action="append", metavar="VALUE", help="a code for no value; may be repeated")
    parser.add_argument("--encoding", help="a CSV's encoding, if not UTF-8")
    parser.add_argument(
        "--skip-rows", type=int, metavar="N", help="the number of lines above the header; found by default"
    )
    parser.add_argument(
        "--no-header", dest="header", action="store_false", default=None, help="name the columns 1, 2, 3 and so on"
    )
    parser.add_argument("--overwrite", action="store_true", default=None, help="replace what --out names")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pdajax", description=__doc__)
    parser.add_argument("--version", action="version", version=f"pdajax {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="train; with no arguments, on the breast-cancer data")
    run.add_argument("config", nargs="?", type=Path, metavar="CONFIG.toml")
    run.add_argument("--data", dest="file", type=Path, help="your table, as CSV or .npz")
    run.add_argument("--target", metavar="COLUMN", help="the column to predict")
    run.add_argument("--task", choices=("classification", "regression"), help="by default, judged from the target")
    run.add_argument("--drop", action="append", metavar="COLUMN", help="leave a column out; may be repeated")
    run.add_argument("--text", action="append", metavar="COLUMN", help="read a column as text; may be repeated")
    run.add_argument("--out", type=Path, metavar="FOLDER", help="where to write; by default a new runs/NAME-N")
    run.add_argument("--resume", type=Path, metavar="FOLDER", help="carry on with a stopped run")
    predict = commands.add_parser("predict", help="predict for the rows of a table, as CSV")
    predict.add_argument("folder", type=Path, metavar="FOLDER", help="the folder of a run")
    predict.add_argument("file", type=Path, metavar="FILE", help="a table with the columns it was trained on")
    predict.add_argument("--out", type=Path, metavar="CSV", help="where to write; by default standard output")
    _file_options(run)
    _file_options(predict)
    return parser


def _fail(message: str) -> int:
    warn(" ".join(["pdajax:", *message.split()]))
    return 2


def main(arguments: list[str] | None = None) -> int:
    """Exit with 0 on success, 1 on a diverged run, 2 on bad input, 130 on Ctrl-C and 143 on SIGTERM."""
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # whatever the locale, users' labels come out whole
        sys.stdout.reconfigure(encoding="utf-8")
    os.environ["MPLBACKEND"] = "Agg"  # figures only go to files, and a notebook's backend may not be installed here
    try:
        # The report says once what a ConvergenceWarning would say after every stretch of steps.
        with exit_on_signal(), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            command, cache = (importlib.import_module(f"pdajax._cli.{name}") for name in (options.command, "cache"))
            with cache.kept_programs():
                return command.main(options)
    except ModuleNotFoundError as error:
        return _fail(f"the command needs {error.name}: install the package with its 'cli' extra.")
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except MemoryError:
        return _fail("there isn't enough memory. Use fewer rows, columns or particles.")
    except ValueError as error:
        return _fail(str(error))
