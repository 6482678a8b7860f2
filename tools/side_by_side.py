#!/usr/bin/env python3
"""Time pullback and a public peer on the same card, one after the other, and update the table and chart of the docs.

Exits with 1 if a case could not be run, and with 2 on bad input.
"""

import argparse
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from peers import processes, results, table
from peers.cases import CASES, Case
from peers.compare import compare
from peers.results import Row

ROOT = Path(__file__).resolve().parent.parent
DATA, CHART, PAGE = "side-by-side.json", "side-by-side.svg", "performance.md"


def warm(cases: list[Case], jobs: int, timeout: float) -> bool:
    """Compiles in parallel. The time limit is for all of it, and what was compiled by then stays cached."""
    began = time.monotonic()

    def one(job: tuple[Case, int]) -> bool:
        case, share = job
        left = round(timeout - (time.monotonic() - began), 1)
        outcome = "warm" if left > 0 else "not started"
        try:
            if left > 0:
                processes.call("peers.timing.warm_case", case, share, timeout=left)
        except processes.Failed as error:
            outcome = str(error)
        name = f"{case.name} {share + 1}/{case.warm_shares}"
        print(f"{time.monotonic() - began:4.0f} s  {name}: {outcome}", flush=True)
        return outcome == "warm"

    shares = [(case, share) for case in cases for share in range(case.warm_shares)]
    with ThreadPoolExecutor(jobs) as pool:
        return all(list(pool.map(one, shares)))


def summary(row: Row) -> str:
    parts = [f"{table.milliseconds(row.ours.ms)} ms"] if row.ours else []
    if row.peer:
        parts.append(f"{row.peer.name} {table.milliseconds(row.peer.ms)} ms")
        parts.append(f"ratio {row.ratio:.2f}")
    if row.failure:
        parts.append(row.failure)
    return f"{row.case} {row.phase}: {'; '.join(parts)}"


def measure(cases: list[Case], program: Path, path: Path, timeout: float) -> bool:
    if not (program.is_file() and os.access(program, os.X_OK)):
        raise ValueError(f"{program} is not a program: build it, or give --program")
    results.add(path, [])  # a bad file is found before any time is spent
    began, succeeded = time.monotonic(), True
    for case in (part for whole in cases for part in whole.by_peer()):
        rows = compare(program, case, timeout)
        results.add(path, rows)
        for row in rows:
            print(f"{time.monotonic() - began:4.0f} s  {summary(row)}", flush=True)
            succeeded &= not row.failure
    return succeeded


def render(docs: Path, sources: list[Path]) -> None:
    """Merges the files into the docs' own. Bad input changes nothing."""
    own = [docs / DATA] if (docs / DATA).exists() else []
    rows = results.merge(row for path in own + sources for row in results.load(path))
    has_chart = any(row.ratio for row in rows)
    text = table.markdown(rows, CHART if has_chart else None)
    page = table.splice((docs / PAGE).read_text("utf-8"), text)
    if has_chart:
        from peers import chart  # nothing else needs matplotlib

        results.replace_file(docs / CHART, chart.svg(rows))
    results.add(docs / DATA, rows)
    results.replace_file(docs / PAGE, page)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("cases", nargs="*", metavar="CASE", help=f"default: {', '.join(CASES)}")
    add(
        "--program",
        type=Path,
        default=ROOT / "build/bin/pullback",
        metavar="PATH",
        help="default: build/bin/pullback",
    )
    add(
        "--timeout",
        type=float,
        default=900,
        metavar="SECONDS",
        help="for each side of a case, or for all of --warm (default: 900)",
    )
    add(
        "--jobs",
        type=int,
        default=os.cpu_count(),
        help="processes of --warm (default: one a core)",
    )
    add(
        "--docs",
        type=Path,
        default=ROOT / "docs",
        metavar="DIR",
        help=f"the folder of {PAGE}",
    )
    mode(
        "--warm",
        action="store_true",
        help="only fill the peers' compile caches, in parallel",
    )
    mode(
        "--results",
        type=Path,
        metavar="FILE",
        help="merge the times into this file, and leave the docs alone",
    )
    mode(
        "--render",
        type=Path,
        nargs="*",
        metavar="FILE",
        help="time nothing: merge these files into the docs",
    )
    arguments = parser.parse_args()
    for name in arguments.cases:
        if name not in CASES:
            parser.error(f"there is no case {name!r}; the cases are {', '.join(CASES)}")
    if arguments.cases and arguments.render is not None:
        parser.error("--render takes files, not cases")
    if not (0 < arguments.timeout <= 86400 and arguments.jobs > 0):
        parser.error(
            "--timeout must be positive and at most a day, and --jobs positive"
        )
    return arguments


def main() -> int:
    arguments = parse_arguments()
    cases = [CASES[name] for name in arguments.cases or CASES]
    succeeded = True
    try:
        if arguments.warm:
            succeeded = warm(cases, arguments.jobs, arguments.timeout)
        elif arguments.render is not None:
            render(arguments.docs, arguments.render)
        else:
            path = arguments.results or arguments.docs / DATA
            succeeded = measure(cases, arguments.program, path, arguments.timeout)
            if not arguments.results:
                render(arguments.docs, [])
    except (OSError, ValueError, ModuleNotFoundError) as error:
        print(f"side_by_side.py: {error}", file=sys.stderr)
        return 2
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
