"""Times one case: pullback first, then its peer."""

import json
import subprocess
from datetime import UTC, datetime
from pathlib import Path

from . import processes
from .cases import Case
from .processes import Failed
from .results import Row, Timing


def time_ours(
    program: Path, case: Case, timeout: float
) -> tuple[str, dict[str, Timing]]:
    """The card's name, and a timing for each phase."""
    command = [
        str(program.absolute()),
        "bench",
        case.benchmark,
        "--json",
        "--device=cuda",
    ]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=timeout, check=False
        )
    except subprocess.TimeoutExpired:
        raise Failed(f"it passed the time limit of {timeout:g} s") from None
    except OSError as error:
        raise Failed(error.strerror) from error
    if done.returncode:
        cause = done.stderr.strip().partition("\n")[0]
        raise Failed(cause or f"it ended with status {done.returncode}")
    try:
        lines = {
            line["phase"]: line for line in map(json.loads, done.stdout.splitlines())
        }
        timings = {p: Timing(lines[p]["ms"], lines[p]["peak_mib"]) for p in case.phases}
        return lines[case.phases[0]]["gpu"], timings
    except (ValueError, KeyError, TypeError) as error:
        raise Failed(f"its output cannot be read ({error!r})") from error


def compare(program: Path, case: Case, timeout: float) -> list[Row]:
    """The case must have one peer for all its phases."""
    date = datetime.now(UTC).isoformat(timespec="seconds")
    rows = [Row(case.name, phase, date) for phase in case.phases]
    side = "pullback"
    try:
        card, ours = time_ours(program, case, timeout)
        for row in rows:
            row.card, row.ours = card, ours[row.phase]
        if case.peer:
            side = "the peer"
            its_card, theirs = processes.call(
                "peers.timing.time_case", case, timeout=timeout
            )
            if its_card != card:
                raise Failed(f"it chose another card, {its_card}")
            for row in rows:
                row.peer = theirs[row.phase]
    except Failed as error:
        for row in rows:
            row.failure = f"{side} could not be run: {error}"
    return rows
