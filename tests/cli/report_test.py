"""`report`: its figures and its file. pages_test.py looks at what the page shows."""

import json
import re

from support import MIB, RMM_LOG, TAGGED, TRACES, CommandTest

HEADER = "op,id,bytes,stream,type,tag\n"


class Report(CommandTest):
    def report(self, text, **variables):
        return self.run_json("report", self.write("t.csv", text), **variables)

    def read_plots(self):
        return json.loads(re.search(r'id="data">(.*)</script>', self.read("t.html"))[1])["plots"]

    def test_says_who_holds_the_peak_and_what_is_never_freed(self):
        result = self.report(TAGGED)
        self.assertEqual((result["peak_live_bytes"], result["peak_event"]), (22 * MIB, 5))
        self.assertEqual(
            result["at_peak"]["tags"],
            [
                {"tag": "weights", "count": 2, "bytes": 16 * MIB},
                {"tag": "cache", "count": 1, "bytes": 6 * MIB},
            ],
        )
        self.assertEqual(
            [block["freed_at"] for block in result["at_peak"]["largest"]], [6, 7, None]
        )
        (left,) = result["never_freed"]["largest"]
        self.assertEqual((left["tag"], left["bytes"], left["allocated_at"]), ("cache", 6 * MIB, 5))

    def test_finds_the_hole_that_a_freed_block_left(self):
        result = self.report(TAGGED)
        self.assertEqual(result["holes_at_peak"]["largest_bytes"], 4 * MIB)
        reserved = result["reserved_at_peak_bytes"]
        self.assertEqual(result["holes_at_peak"]["bytes"], reserved - 22 * MIB)
        cells = self.read_plots()["map"]
        self.assertEqual(cells[len(cells) * 6 * MIB // reserved], 100)
        self.assertEqual(cells[len(cells) * 10 * MIB // reserved], 0)

    def test_a_real_trace_is_accounted_for(self):
        result = self.run_json("report", TRACES / "gpt2_train.csv")
        self.assertTrue((self.folder / "gpt2_train.html").exists())
        self.assertEqual(result["at_peak"]["bytes"], result["peak_live_bytes"])
        used = result["reserved_at_peak_bytes"] - result["holes_at_peak"]["bytes"]
        padding = used - result["peak_live_bytes"]
        self.assertIn(padding, range(256 * result["at_peak"]["count"]))

    def test_needs_none_of_the_memory_that_the_trace_asks_for(self):
        types = ["Device", "Host", "Shared", "SVM", "Unified"]
        rows = "".join(f"alloc,{i},{1 << 40},0,{name},\n" for i, name in enumerate(types))
        result = self.report(HEADER + rows)
        self.assertEqual([row["type"] for row in result["at_peak"]["types"]], types)
        self.assertGreaterEqual(result["peak_reserved_bytes"], 5 << 40)

    def test_the_environment_changes_nothing(self):
        plain = self.report(TAGGED)
        settings = {"DRVGPU_BUDGET": "1M", "DRVGPU_CHECK": "1", "DRVGPU_POOL": "0"}
        settings |= {"DRVGPU_RESERVE": "1G", "DRVGPU_TRACE": "t.csv"}
        self.assertEqual(self.report(TAGGED, **settings), plain)
        self.assertEqual(self.read("t.csv"), TAGGED)

    def test_a_million_events_make_a_small_page_that_keeps_a_spike(self):
        rows = [f"alloc,{i},512,0,,tag {i}\n" for i in range(200_000)]
        rows += ["alloc,999999,256,0,,\nfree,999999,256,0,,\n"] * 399_999
        rows.insert(345_678, f"alloc,999999,{1 << 30},0,,spike\nfree,999999,0,0,,\n")
        result = self.report(HEADER + "".join(rows))
        self.assertEqual((result["events"], result["at_peak"]["tag_count"]), (1_000_000, 200_001))
        self.assertLess(len(self.read("t.html")), 200_000)
        least, most, _ = max(self.read_plots()["by_event"], key=lambda row: row[1])
        self.assertEqual((least, most), (200_000 * 512, 200_000 * 512 + (1 << 30)))

    def test_reads_an_rmm_log_with_its_times(self):
        result = self.report(RMM_LOG)
        self.assertEqual((result["duration_ns"], result["never_freed"]["bytes"]), (300_000, 1000))
        self.assertEqual(len(result["warnings"]), 1)

    def test_never_writes_over_the_trace(self):
        self.write("t.html", TAGGED)
        (self.folder / "link.html").symlink_to("t.html")
        for options in ([], ["-o", "./t.html"], ["-o", "link.html"]):
            self.expect_error("the trace itself", "report", "t.html", *options)
        self.assertEqual(self.read("t.html"), TAGGED)

    def test_replaces_only_a_page(self):
        self.write("t.csv", TAGGED)
        self.expect_error("not a page", "report", "t.csv", "-o", self.write("other.csv", TAGGED))
        self.assertEqual(self.read("other.csv"), TAGGED)
        self.expect_error("name", "report", "t.csv", "-o", "-")
        for _ in range(2):
            self.run_command("report", "t.csv", "-o", "page")

    def test_a_failure_leaves_the_old_page(self):
        self.write("t.html", "old")
        self.expect_error("t.csv:2:", "report", self.write("t.csv", HEADER + "free,x,1,0,,\n"))
        self.assertEqual(self.read("t.html"), "old")
        self.expect_error("no directory", "report", "t.csv", "-o", "absent/t.html")
        self.expect_error("is a directory", "report", "t.csv", "-o", ".")
