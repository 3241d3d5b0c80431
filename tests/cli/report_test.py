"""`report`: its figures and its file. pages_test.py looks at what the page shows."""

import json
import os
import pickle
import re

from support import MIB, RMM_LOG, TAGGED, TRACES, V2, CommandTest, make_wasteful_trace

HEADER = "op,id,bytes,stream,type,tag\n"


class Report(CommandTest):
    def report(self, text, **variables):
        return self.run_json("report", self.write("t.csv", text), **variables)

    def read_plots(self, side="device"):
        data = json.loads(re.search(r'id="data">(.*)</script>', self.read("t.html"))[1])
        return data["plots"][side]

    def list_findings(self, rows):
        return [finding["kind"] for finding in self.report(V2 + "\n".join(rows) + "\n")["findings"]]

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
        least, most, *_ = max(self.read_plots()["by_event"], key=lambda row: row[1])
        self.assertEqual((least, most), (200_000 * 512, 200_000 * 512 + (1 << 30)))

    def test_shows_device_and_host_memory_apart_each_at_its_own_peak(self):
        rows = [f"alloc,1,{8 * MIB},0,Device,a", f"alloc,2,{2 * MIB},0,Unified,b", "free,1,0,0,,"]
        rows += [f"alloc,3,{32 * MIB},0,Shared,c", f"alloc,4,{MIB},0,Host,d"]
        result = self.report(HEADER + "\n".join(rows) + "\n")
        device, host = result["device"], result["host"]
        self.assertEqual((device["peak_live_bytes"], device["peak_event"]), (10 * MIB, 2))
        self.assertEqual((host["peak_live_bytes"], host["peak_event"]), (33 * MIB, 5))
        self.assertEqual([row["tag"] for row in device["at_peak"]["tags"]], ["a", "b"])
        self.assertEqual([row["tag"] for row in host["never_freed"]["tags"]], ["c", "d"])
        self.assertLess(device["peak_reserved_bytes"], 32 * MIB)
        for memory in (device, host, result):
            used = memory["reserved_at_peak_bytes"] - memory["holes_at_peak"]["bytes"]
            self.assertEqual(used, memory["peak_live_bytes"])
        self.assertEqual(result["peak_live_bytes"], 35 * MIB)
        text = self.run_command("report", "t.csv").stdout
        self.assertRegex(text, r"device memory: peak 10(\.0+)? MiB live, .* \(simulated\)")

    def test_the_bands_of_each_stack_add_up_to_the_live_bytes(self):
        rows = [f"alloc,{i},{i * 1000},0,{i},,tag {i},{'model' * (i % 2)}" for i in range(1, 21)]
        self.report(V2 + "\n".join([*rows, "free,20,0,0,30"]) + "\n")
        plots = self.read_plots()
        names = [band["name"] for band in plots["tags"]]
        self.assertEqual(names, [*(f"tag {i}" for i in range(20, 13, -1)), None])
        peaks = {band["name"]: max(band["by_time"]) for band in plots["pools"]}
        self.assertEqual(peaks, {"the manager's Device pool": 110_000, "model": 100_000})
        for stack in ("tags", "pools"):
            for axis in ("by_event", "by_time"):
                sums = map(sum, zip(*(band[axis] for band in plots[stack]), strict=True))
                self.assertEqual(list(sums), [row[1] for row in plots[axis]])

    def test_sets_copies_against_the_link(self):
        pageable, down, small = self.report(make_wasteful_trace())["copies"]
        self.assertEqual(
            [pageable[key] for key in ("route", "from", "direction", "count", "bytes")],
            ["staged", "pageable", "upload", 40, 400_000_000],
        )
        self.assertAlmostEqual(pageable["gb_per_s"], 10)
        self.assertAlmostEqual(pageable["share_of_link"], 0.2)
        self.assertAlmostEqual(down["share_of_link"], 1)
        self.assertAlmostEqual(small["seconds"], 0.004)

    def test_names_what_to_change_and_whose_it_is(self):
        growth, pageable, small = self.report(make_wasteful_trace())["findings"]
        self.assertEqual(growth["title"], "Device memory tagged 'history' keeps growing")
        self.assertRegex(pageable["evidence"], "40.0 ms, and the link needs 8.00 ms.*'frames'")
        self.assertIn("HostRegistration", pageable["fix"])
        self.assertRegex(small["evidence"], "^400 copies.*'knobs'")
        self.assertIn("CopyBatch", small["fix"])

    def test_growth_is_found_with_no_tags_or_times_and_with_a_new_tag_each_time(self):
        for time, tag in (("", ""), ("{}", "request {}")):
            rows = [f"alloc,{i},{MIB},0,{time.format(i)},Shared,{tag.format(i)}" for i in range(99)]
            (growth,) = self.report(V2 + "\n".join(rows) + "\n")["findings"]
            self.assertEqual(growth["title"], "Host memory keeps growing")

    def test_loading_and_steady_work_are_not_growth(self):
        loading = [f"alloc,{i},{MIB},0,{i}" for i in range(100)]
        self.assertEqual(self.list_findings([*loading, "free,0,0,0,1000"]), [])
        work = [f"alloc,100,{MIB},0,{i}\nfree,100,0,0,{i}" for i in range(1000, 5000, 1000)]
        self.assertEqual(self.list_findings(loading + work), [])
        late_peak = [f"alloc,101,{MIB},0,4000", f"alloc,102,{MIB},0,4000"]
        self.assertEqual(self.list_findings(loading + work + late_peak), [])
        for name in ("gpt2_train.csv", "fft_batches.csv"):
            self.assertEqual(self.run_json("report", TRACES / name)["findings"], [])

    def test_blocks_that_replace_those_from_before_the_recording_are_not_growth(self):
        def ring(freed):
            return [f"free,{1000 + i},{freed},0,{i}\nalloc,{i},{MIB},0,{i}" for i in range(100)]

        self.assertEqual(self.list_findings(ring(MIB)), [])
        self.assertEqual(self.list_findings(ring("")), [])
        self.assertEqual(self.list_findings(ring(1024)), ["growth"])
        leak = [f"alloc,{i},{MIB},0,{i}" for i in range(100)]
        for free in ("free,1000,,0,70", f"free,1000,{100 * MIB},0,70,Host"):
            self.assertEqual(self.list_findings([*leak[:70], free, *leak[70:]]), ["growth"])

    def test_copies_that_no_batch_or_pinning_would_help_are_no_finding(self):
        def copy(time, ends, size=256):
            return f"copy,,{size},0,{time},,,,direct,{ends},1000,"

        up, down = "pinned,device", "device,pinned"
        self.assertEqual(self.list_findings(copy(i, up) for i in range(200)), ["small_copies"])
        self.assertEqual(self.list_findings(copy(i * 10**7, up) for i in range(200)), [])
        self.assertEqual(self.list_findings(copy(i, (up, down)[i % 2]) for i in range(200)), [])
        for ends in (up, "file,device", "pageable,pinned"):
            self.assertEqual(self.list_findings(copy(i, ends, 64 * MIB) for i in range(9)), [])

    def test_says_which_command_reads_a_snapshot(self):
        (self.folder / "s.pickle").write_bytes(pickle.dumps({"segments": []}))
        for command in ("report", "replay"):
            self.expect_error("python -m drvgpu report", command, "s.pickle")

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
        self.expect_error("not a regular file", "report", "absent.csv", "-o", os.devnull)
