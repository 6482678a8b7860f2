"""Runs clang-tidy on the given files, a folder's at a time.

Most of its time goes on the standard headers, so files with the same flags are joined
into one translation unit. Those whose private names clash wait for the next unit.
misc-unused-using-decls reads only a unit's main file, so it misses the joined ones.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TIDY, CLANG = "clang-tidy-19", "clang++-19"
Flags = tuple[str, ...]


def flags_by_file(build: Path) -> dict[Path, Flags]:
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(e["file"]).resolve(): shlex.split(e["command"]) for e in entries}
    return {
        file: tuple(words[1 : words.index("-o")]) for file, words in commands.items()
    }


def run(*command: str | Path) -> tuple[bool, str]:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.returncode == 0, done.stdout + done.stderr


def join(files: list[Path], flags: Flags, unit: Path) -> list[Path]:
    """Writes `unit` from the first file and those that compile with it, and returns them."""
    while len(files) > 1:
        lines = (f'#include "{file}"  // NOLINT\n' for file in files)
        unit.write_text("".join(lines))
        compiles, output = run(CLANG, *flags, "-fsyntax-only", "-ferror-limit=0", unit)
        if compiles:
            break
        blamed = set(re.findall(r"^(.+?):\d+:\d+: error:", output, re.MULTILINE))
        kept = files[:1] + [file for file in files[1:] if str(file) not in blamed]
        files = kept if kept != files else files[: len(files) // 2]
    return files


def findings(files: list[Path], flags: Flags, build: Path) -> str:
    found = ""
    # Inside the checkout, where clang-tidy finds its settings.
    with tempfile.TemporaryDirectory(dir=build) as folder:
        unit = Path(folder) / "unit.cpp"
        while files:
            joined = join(files, flags, unit)
            if len(joined) > 1:
                passed, output = run(TIDY, "--quiet", unit, "--", *flags)
            else:
                passed, output = run(TIDY, "--quiet", "-p", build, *joined)
            if not passed:
                found += output or f"{TIDY} failed on {joined[0]}\n"
            files = [file for file in files if file not in joined]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="holds compile_commands.json")
    parser.add_argument("files", type=Path, nargs="+")
    options = parser.parse_args()

    known = flags_by_file(options.build)
    groups: dict[tuple[Path, Flags], list[Path]] = defaultdict(list)
    for file in map(Path.resolve, options.files):
        # clang-tidy guesses the flags of a file that the build leaves out.
        groups[(file.parent, known[file]) if file in known else (file, ())].append(file)
    largest_first = sorted(groups, key=lambda key: -len(groups[key]))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        found = "".join(
            pool.map(
                lambda key: findings(groups[key], key[1], options.build), largest_first
            )
        )
    sys.exit(found or 0)


if __name__ == "__main__":
    main()
