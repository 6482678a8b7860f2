"""Merging, rendering and the command itself. Needs matplotlib, but neither PyTorch nor a GPU."""

import contextlib
import io
import itertools
import json
import re
import shutil
import tempfile
import unittest
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import side_by_side
from peers import chart, processes, results, table
from peers.cases import CASES
from peers.results import PeerTiming, Row, Timing


def pair(day, ours=1.0, theirs=2.0, case="kda_short", card="Card A", **peer):
    peer = PeerTiming("FLA", {"torch": "2.11"}, 2000, theirs, **peer)
    return Row(case, "fwd+bwd", date(day), card, Timing(ours, 1000), peer)


def failure(day, why="the peer could not be run: no luck"):
    return Row("kda_short", "fwd+bwd", date(day), "Card B", Timing(0.5, 7), None, why)


def date(day):
    return f"2030-01-{day:02}T00:00:00+00:00"


def cells(rows, case="kda_short"):
    lines = table.markdown(results.merge(rows), None).splitlines()
    (line,) = (line for line in lines if line.startswith(f"| `{case}`"))
    return [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[3:-1]]


class Merging(unittest.TestCase):
    def assert_merges(self, rows, kept):
        for order in itertools.permutations(rows):
            self.assertEqual(results.merge([*order, *order]), kept)

    def test_the_newest_pair_replaces_older_pairs_and_failures(self):
        newest = pair(3, 4, 5, card="Card B")
        self.assert_merges([pair(1), failure(2), newest], [newest])

    def test_the_newest_failure_stands_beside_the_pair(self):
        self.assert_merges([pair(1), failure(2), failure(3)], [pair(1), failure(3)])

    def test_other_cases_are_kept_in_the_order_of_the_table(self):
        other = pair(2, case="attention_gqa")
        self.assert_merges([pair(1), other], [other, pair(1)])


class Table(unittest.TestCase):
    def test_a_win(self):
        wanted = ["FLA", "0.800", "123", "154.25", "1,000 / 2,000", "1", ""]
        self.assertEqual(cells([pair(1, 0.8, 123.4)]), wanted)
        self.assertIn(
            "1. Card A, 2030-01-01, torch 2.11", table.markdown([pair(1)], None)
        )

    def test_a_loss_is_said_even_if_it_rounds_to_a_tie(self):
        self.assertEqual(cells([pair(1, 1, 0.999)])[-1], "**The peer is faster.**")

    def test_the_peer_gets_the_better_of_its_two_times(self):
        self.assertEqual(cells([pair(1, graph_ms=3)])[2], "2.00")
        replayed = cells([pair(1, graph_ms=1.5)])
        self.assertEqual(replayed[2:4], ["1.50", "1.50"])
        self.assertIn("2.00 ms without", replayed[-1])
        self.assertIn("graph failed: why", cells([pair(1, graph_error="why")])[-1])

    def test_a_failed_rerun_lends_no_figure_to_the_pair(self):
        shown = cells([pair(1), failure(2)])
        self.assertEqual(shown[:-1], cells([pair(1)])[:-1])
        self.assertIn("rerun on 2030-01-02, the peer could not be run", shown[-1])

    def test_what_is_missing_is_said(self):
        self.assertEqual(cells([failure(1)])[1:4], ["0.500", "-", "-"])
        self.assertIn("no luck", cells([failure(1)])[-1])
        self.assertEqual(cells([])[-1], "Not measured.")
        self.assertIn("no public peer", cells([], "hybrid_500m")[-1])
        self.assertIn("faster peer was not timed", cells([], "ttt_lm")[-1])

    def test_a_message_stays_text(self):
        shown = cells([failure(1, f"a | b\n*c* {table.END}")])
        self.assertEqual(len(shown), 7)
        self.assertIn(r"a \| b \*c\* \<!--", shown[-1])
        self.assertNotIn(table.END, shown[-1])

    def test_markers_must_be_in_order_and_single(self):
        both = table.BEGIN + table.END
        for page in "", table.BEGIN, table.END + table.BEGIN, both + both:
            self.assertRaises(ValueError, table.splice, page, "new")


class Chart(unittest.TestCase):
    def test_text_stays_text_and_the_file_repeats(self):
        rows = [pair(1, card="<$A$>"), failure(2), pair(1, 4, 1, "ttt_lm", "B")]
        svg = chart.svg(rows)
        texts = [e.text for e in ElementTree.fromstring(svg).iterfind(".//{*}text")]
        for wanted in "2.00×", "0.25×", "FLA, on <$A$>", "FLA *, on B":
            self.assertIn(wanted, texts)
        self.assertEqual(texts.count("kda_short, fwd+bwd"), 1)
        self.assertIn(chart.LOSS, svg)
        self.assertEqual(svg, chart.svg(rows))


class Processes(unittest.TestCase):
    def test_a_result_comes_back(self):
        self.assertEqual(processes.call("math.hypot", 3, 4, timeout=60), 5)

    def test_each_way_to_fail_is_named(self):
        for target, argument, timeout, message in (
            ("no_such_peer.run", 0, 60, "the package no_such_peer is missing"),
            ("math.sqrt", -1, 60, "ValueError"),
            ("os._exit", 3, 60, "status 3"),
            ("time.sleep", 600, 0.2, "time limit of 0.2 s"),
        ):
            with self.assertRaisesRegex(processes.Failed, message):
                processes.call(target, argument, timeout=timeout)


class Command(unittest.TestCase):
    def setUp(self):
        self.docs = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.page, self.data = (
            self.docs / "performance.md",
            self.docs / "side-by-side.json",
        )
        self.page.write_text(f"before\n{table.BEGIN}stale{table.END}\nafter\n")
        self.program = self.docs / "pullback"
        line = {"phase": "fwd+bwd", "ms": 1, "peak_mib": 1000, "gpu": "Card A"}
        self.write_program(f"echo '{json.dumps(line)}'")
        self.peer = self.enterContext(mock.patch.object(processes, "call"))
        self.peer.return_value = "Card A", {"fwd+bwd": pair(1).peer}

    def write_program(self, script):
        self.program.write_text(f"#!/bin/sh\n{script}\n")
        self.program.chmod(0o755)

    def run_tool(self, *arguments):
        argv = ["tool", "--docs", self.docs, "--program", self.program, *arguments]
        self.output = io.StringIO()
        with (
            mock.patch("sys.argv", list(map(str, argv))),
            contextlib.redirect_stdout(self.output),
            contextlib.redirect_stderr(self.output),
        ):
            try:
                return side_by_side.main()
            except SystemExit as stop:
                return stop.code

    def files(self):
        return {path.name: path.read_bytes() for path in self.docs.iterdir()}

    def test_measuring_and_rendering_apart(self):
        apart, page = self.docs / "apart.json", self.page.read_text()
        self.assertEqual(self.run_tool("kda_short", "--results", apart), 0)
        self.assertEqual((self.page.read_text(), self.data.exists()), (page, False))
        self.assertEqual(self.run_tool("--render", apart), 0)
        self.assertEqual(json.loads(self.data.read_text())[0]["ratio"], 2)
        self.assertRegex(
            self.page.read_text(), r"(?s)^before\n.*svg.*\| 2\.00 \|.*\nafter\n$"
        )
        self.assertNotIn("stale", self.page.read_text())
        files = self.files()
        self.assertEqual(self.run_tool("--render", apart), 0)
        self.assertEqual(self.files(), files)

    def test_each_case_is_saved_before_the_next(self):
        self.peer.side_effect = [self.peer.return_value, KeyboardInterrupt]
        self.assertRaises(KeyboardInterrupt, self.run_tool, "kda_short", "ttt_lm")
        self.assertEqual([row.case for row in results.load(self.data)], ["kda_short"])

    def test_a_failure_keeps_the_pair_and_the_next_case_runs(self):
        self.run_tool("kda_short")
        (before,) = results.load(self.data)
        self.peer.side_effect = [processes.Failed("no luck"), self.peer.return_value]
        self.assertEqual(self.run_tool("kda_short", "ttt_lm"), 1)
        kept, failed, following = results.load(self.data)
        self.assertEqual((kept, failed.ratio, following.ratio), (before, None, 2))

    def test_each_phase_meets_its_own_peer(self):
        line = {"ms": 1, "peak_mib": 1000, "gpu": "Card A"}
        phases = "fwd", "fwd+bwd"
        self.write_program(
            "\n".join(f"echo '{json.dumps(line | {'phase': p})}'" for p in phases)
        )
        self.peer.side_effect = [processes.Failed("no luck"), self.peer.return_value]
        self.assertEqual(self.run_tool("kda_long"), 1)
        asked = [call.args[1] for call in self.peer.call_args_list]
        self.assertEqual(
            [(case.phases, case.peer.builder) for case in asked],
            [(("fwd",), "kda.fla"), (("fwd+bwd",), "kda.cudnn")],
        )
        self.assertEqual([row.ratio for row in results.load(self.data)], [None, 2])

    def test_a_further_peer_has_a_row_of_its_own(self):
        line = {"phase": "step", "ms": 1, "peak_mib": 1000, "gpu": "Card A"}
        self.write_program(f"[ $2 = qlora_long ] && echo '{json.dumps(line)}'")
        self.peer.side_effect = [
            ("Card A", {"step": PeerTiming(name, {}, 2000, ms)})
            for name, ms in (("Fast", 2), ("Slow", 5))
        ]
        self.assertEqual(self.run_tool("qlora_long", "qlora_long/unsloth"), 0)
        self.assertEqual(self.peer.call_args.args[1].peer.name, "Unsloth, NF4")
        for row in "Fast | 1.00 | 2.00", "Slow | 1.00 | 5.00":
            self.assertIn(f"| `qlora_long` | step | {row} |", self.page.read_text())

    def test_times_of_two_cards_make_no_pair(self):
        self.peer.return_value = "Card B", {"fwd+bwd": pair(1).peer}
        self.assertEqual(self.run_tool("kda_short"), 1)
        self.assertIsNone(results.load(self.data)[0].ratio)

    def test_when_ours_fails_the_peer_is_spared(self):
        for script, message in (
            ("echo 'no GPU' >&2; exit 2", "no GPU"),
            ("echo nonsense", "cannot be read"),
            ("exec sleep 600", "time limit"),
        ):
            self.write_program(script)
            self.assertEqual(self.run_tool("kda_short", "--timeout", 1), 1)
            self.assertIn(message, results.load(self.data)[0].failure)
        self.peer.assert_not_called()

    def test_warming_runs_each_share_and_writes_nothing(self):
        files = self.files()
        self.assertEqual(self.run_tool("--warm", "kda_long", "small_ops"), 0)
        shares = sorted(call.args[2] for call in self.peer.call_args_list)
        self.assertEqual(shares, list(range(CASES["kda_long"].warm_shares)))
        self.assertEqual(self.files(), files)

    def test_bad_input_changes_nothing(self):
        results.add(self.data, [pair(1)])
        (good,) = json.loads(self.data.read_text())
        bad = self.docs / "bad.json"
        changes = (
            {"case": "x"},
            {"peer": None},
            {"date": "2030-01-01"},
            {"ours": {"ms": 0, "peak_mib": 1}},
        )
        for text in "{", "[1]", *(json.dumps([good | change]) for change in changes):
            bad.write_text(text)
            files = self.files()
            for arguments in ("--render", bad), ("kda_short", "--results", bad):
                self.assertEqual(self.run_tool(*arguments), 2)
                self.assertIn(
                    "bad.json is not a file of results", self.output.getvalue()
                )
            self.assertEqual(self.files(), files)
        self.assertEqual(self.run_tool("kda_shrot"), 2)
        self.assertEqual(self.run_tool("--program", self.docs / "none"), 2)
        self.peer.assert_not_called()

    def test_the_table_of_the_docs_is_that_of_their_data(self):
        for path in self.page, self.data:
            shutil.copy(side_by_side.ROOT / "docs" / path.name, path)
        page = self.page.read_text("utf-8")
        self.assertEqual(self.run_tool("--render"), 0)
        self.assertEqual(self.page.read_text("utf-8"), page)
