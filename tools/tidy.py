"""Runs clang-tidy on the given files, a folder's at a time.

Most of its time goes on the standard headers, so files with the same flags are joined
into one translation unit. Those whose private names clash wait for the next unit.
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

TIDY, CLANG = ("clang-tidy-19", "--quiet"), "clang++-19"
JOINED = "--checks=-misc-unused-using-decls"  # it reads only a unit's main file
GCC_ONLY = "-Wno-subobject-linkage"
TESTS = Path(__file__).resolve().parents[1] / "tests"
Flags = tuple[str, ...]


def sources_of(file: Path, flags: Flags) -> list[Path]:
    """The file itself, or those that it includes if it is a unit of cmake/Unity.cmake."""
    if file.parent.name != "unity":
        return [file]
    roots = [Path(flag[2:]) for flag in flags if flag.startswith("-I")]
    names = re.findall(r"#include <(.+)>", file.read_text())
    return [root / name for name in names for root in roots if (root / name).exists()]


def flags_by_file(build: Path) -> dict[Path, Flags]:
    found = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        flags = tuple(w for w in words[1 : words.index("-o")] if w != GCC_ONLY)
        for file in sources_of(Path(entry["file"]), flags):
            found[file.resolve()] = flags
    return found


def run(*command: str | Path) -> tuple[bool, str]:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.returncode == 0, done.stdout + done.stderr


def write_unit(files: list[Path], unit: Path) -> Path:
    unit.write_text("".join(f'#include "{file}"  // NOLINT\n' for file in files))
    return unit


def without_clashes(files: list[Path], errors: str) -> list[Path]:
    """The first file and those that the errors do not name; if they name none, half."""
    blamed = set(re.findall(r"^(.+?):\d+:\d+: error:", errors, re.MULTILINE))
    kept = files[:1] + [file for file in files[1:] if str(file) not in blamed]
    return kept if kept != files else files[: len(files) // 2]


def lint_some(
    files: list[Path], flags: Flags, build: Path, unit: Path
) -> tuple[list[Path], bool, str]:
    """Lints the first file and those that compile with it, and says which and how it went."""
    source_of_flags: tuple[str | Path, ...] = ("--", *flags) if flags else ("-p", build)
    flags = (*flags, "-ferror-limit=0")
    if len(files) > 4:  # so many often clash, and the compiler finds that out sooner
        compiles, errors = run(CLANG, *flags, "-fsyntax-only", write_unit(files, unit))
        if not compiles:
            files = without_clashes(files, errors)
    while len(files) > 1:
        passed, output = run(*TIDY, JOINED, write_unit(files, unit), "--", *flags)
        errors = "\n".join(re.findall(r".*\[clang-diagnostic-.*", output))
        if not errors:
            return files, passed, output
        files = without_clashes(files, errors)
    return files, *run(*TIDY, *files, *source_of_flags)


def findings(files: list[Path], flags: Flags, build: Path) -> str:
    found = ""
    # Inside the checkout, where clang-tidy finds its settings.
    with tempfile.TemporaryDirectory(dir=build) as folder:
        unit = Path(folder) / "unit.cpp"
        while files:
            done, passed, output = lint_some(files, flags, build, unit)
            if not passed:
                found += output or f"clang-tidy failed on {done[0]}\n"
            files = [file for file in files if file not in done]
    return found


def family(file: Path) -> Path:
    """The folder whose files may be joined. The folders of tests are small, and count as one."""
    return TESTS if file.is_relative_to(TESTS) else file.parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="holds compile_commands.json")
    parser.add_argument("files", type=Path, nargs="+")
    options = parser.parse_args()

    known = flags_by_file(options.build)
    groups: dict[tuple[Path, Flags], list[Path]] = defaultdict(list)
    for file in map(Path.resolve, options.files):
        # clang-tidy guesses the flags of a file that the build leaves out.
        groups[(family(file), known[file]) if file in known else (file, ())].append(
            file
        )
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
