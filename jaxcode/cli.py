"""The `jaxcode` command."""

import argparse
import importlib
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import jaxcode as jc
from jaxcode.experiments import PAPERS, CommandError

_INTERRUPTED = 130  # what shells report for Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain(f"warning: {message}")
            _run(arguments)
    except (CommandError, OSError) as error:  # a DownloadError is an OSError
        _complain(str(error))
        return 1
    except KeyboardInterrupt:
        _complain("interrupted")
        return _INTERRUPTED
    return 0


def _run(arguments: argparse.Namespace) -> None:
    # Imported here, so that --help does not wait for matplotlib.
    from jaxcode.experiments import demo, report

    out = report.output_folder(arguments.out)
    if arguments.command == "demo":
        demo.run(arguments.folder, out)
        return
    names = list(PAPERS) if arguments.paper == "all" else [arguments.paper]
    papers = {name: importlib.import_module(PAPERS[name]) for name in names}
    for paper in papers.values():  # so that a failed download comes before any long fit
        for data_set in paper.DATA_SETS:
            getattr(jc.datasets, data_set)()
    for name, paper in papers.items():
        with report.keeping_tables(out / f"{name}.md"):
            paper.run(out, quick=arguments.quick)


def _complain(message: str) -> None:
    print("jaxcode:", *(line.strip() for line in message.splitlines()), file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxcode", description=jc.__doc__)
    parser.add_argument("--version", action="version", version=f"jaxcode {jc.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.add_argument(
            "--out",
            type=Path,
            default=Path("jaxcode-output"),
            metavar="DIR",
            help="the folder for figures and tables (default: %(default)s)",
        )
        return subparser

    demo = command("demo", "learn a dictionary from photographs, and draw its atoms")
    demo.add_argument(
        "folder",
        nargs="?",
        type=Path,
        metavar="FOLDER",
        help="your own images (default: a photograph that ships with matplotlib)",
    )
    reproduce = command("reproduce", "repeat a paper's experiments, on data fetched at first use")
    reproduce.add_argument("paper", choices=[*PAPERS, "all"])
    reproduce.add_argument("--quick", action="store_true", help="a short run with rough results")
    return parser
