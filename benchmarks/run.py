"""Run the benchmarks, and write their tables into docs/.

A page asks for a table with `<!-- script section -->` and `<!-- end -->` on lines of their own.
Those of `accelerator` are measured on a GPU or a TPU, if JAX has one; all others on the CPU.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PAGES = sorted((HERE.parent / "docs").glob("*.md"))
TABLE = re.compile(r"^<!-- (\w+) (\w+) -->\n.*?^<!-- end -->$", re.MULTILINE | re.DOTALL)


def write_table(page, script, section, table):
    # Read again for each row, so that edits made to the page during a long run are kept.
    text = page.read_text("utf-8")
    old = next(old for old in TABLE.finditer(text) if old.groups() == (script, section))
    new = f"<!-- {script} {section} -->\n{table.strip()}\n<!-- end -->"
    page.write_text(text[: old.start()] + new + text[old.end() :], "utf-8")


def measure(page, script, section):
    """Write a section's table into `page` row by row, so that an interrupted run keeps its rows.

    Each section gets a process of its own, so that none warms up the next.
    """
    print(f"\n{script}.{section}", flush=True)
    command = [sys.executable, HERE / f"{script}.py", section]
    environment = os.environ | ({} if script == "accelerator" else {"JAX_PLATFORMS": "cpu"})
    output = ""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, encoding="utf-8", env=environment
    ) as run:
        for line in run.stdout:
            print(line, end="", flush=True)
            output += line
            write_table(page, script, section, output)
    if run.returncode:
        raise subprocess.CalledProcessError(run.returncode, command)
    if not output:
        print("JAX has no device for this table, so it stays as it is.")


def main():
    tables = [(page, *found) for page in PAGES for found in TABLE.findall(page.read_text("utf-8"))]
    known = [name for _, script, section in tables for name in (script, f"{script}.{section}")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(dict.fromkeys(known)))
    chosen = set(parser.parse_args().names or known)
    if unknown := chosen - set(known):
        parser.error(f"no page asks for {', '.join(sorted(unknown))}; --help lists the names")
    for page, script, section in tables:
        if chosen & {script, f"{script}.{section}"}:
            measure(page, script, section)


if __name__ == "__main__":
    main()
