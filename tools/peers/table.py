"""The results as Markdown, between two markers of a page."""

import re

from .cases import CASES, Case
from .results import PeerTiming, Row

BEGIN, END = "<!-- side-by-side: begin -->", "<!-- side-by-side: end -->"
HEADER = "Case|Phase|Peer|Ours, ms|Peer, ms|Ratio|Peak MiB, ours / peer|Run|Remarks"


def plain(text: str) -> str:
    """Keeps text from a file or an error message from being read as markup."""
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.split()))


def milliseconds(ms: float) -> str:
    return f"{ms:.0f}" if ms >= 99.95 else f"{ms:#.3g}"


def number(item: str, items: list[str]) -> int:
    """The place of an item in a numbered list, which gains it if it is new."""
    if item not in items:
        items.append(item)
    return items.index(item) + 1


def run_of(row: Row) -> str:
    versions = row.peer.versions.items() if row.peer else ()
    parts = [row.card or "", row.date[:10], *(" ".join(pair) for pair in versions)]
    return plain(", ".join(parts))


def graph_remarks(peer: PeerTiming) -> list[str]:
    if peer.graph_error:
        return [f"The peer's CUDA graph failed: {plain(peer.graph_error)}."]
    if peer.ms < peer.plain_ms:
        return [f"Peer in a CUDA graph; {milliseconds(peer.plain_ms)} ms without."]
    return []


def remarks(case: Case, rows: list[Row]) -> str:
    said = [] if rows else ["Not measured."]
    for row in rows:
        if row.failure:
            when = f"In a rerun on {row.date[:10]}," if len(rows) > 1 else "No ratio:"
            said.append(f"{when} {plain(row.failure)}.")
        elif row.peer and row.ratio and case.peer:
            if row.ratio < 1:
                winner = "copy" if case.peer.is_bound else "peer"
                said.append(f"**The {winner} is faster.**")
            said += graph_remarks(row.peer)
    if not case.peer:
        said.append("There is no public peer.")
    elif case.peer.faster:
        said.append(f"A faster peer was not timed: {case.peer.faster}.")
    return " ".join(said)


def cells(case: Case, phase: str, rows: list[Row], runs: list[str]) -> list[str]:
    """Every figure comes from the first row, which is the one that succeeded if any did."""
    row = rows[0] if rows else Row(case.name, phase, "")
    peer, sides = row.peer or case.peer, (row.ours, row.peer)
    return [
        f"`{case.benchmark}`",
        phase,
        plain(peer.name) if peer else "none",
        *(milliseconds(side.ms) if side else "-" for side in sides),
        f"{row.ratio:.2f}" if row.ratio else "-",
        " / ".join(f"{side.peak_mib:,.0f}" if side else "-" for side in sides),
        str(number(run_of(row), runs)) if row.ours else "-",
        remarks(case, rows),
    ]


def markdown(rows: list[Row], chart: str | None) -> str:
    """The table of merged rows, under the chart with that file name."""
    runs: list[str] = []
    notes: dict[str, dict[str, None]] = {}
    header = HEADER.split("|")
    table = [header, ["---"] * len(header)]
    for case in (part for whole in CASES.values() for part in whole.by_peer()):
        for phase in case.phases:
            own = [row for row in rows if (row.case, row.phase) == (case.name, phase)]
            table.append(cells(case, phase, own, runs))
        if case.peer and case.peer.note:
            notes.setdefault(case.peer.note, {})[f"`{case.benchmark}`"] = None
    blocks = [
        [f"![The ratios of the table below]({chart})"] if chart else [],
        [f"| {' | '.join(line)} |" for line in table],
        [f"- {', '.join(names)}: {note}" for note, names in notes.items()],
        ["The runs:"] if runs else [],
        [f"{i}. {run}" for i, run in enumerate(runs, 1)],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def splice(page: str, text: str) -> str:
    before, _, rest = page.partition(BEGIN)
    if page.count(BEGIN) != 1 or page.count(END) != 1 or END not in rest:
        raise ValueError(f"the page must hold {BEGIN} and then {END}, once each")
    return f"{before}{BEGIN}\n\n{text}\n\n{END}{rest.partition(END)[2]}"
