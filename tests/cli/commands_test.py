"""`info`, `replay`, and what all commands share."""

from support import MIB, RMM_LOG, TAGGED, CommandTest


class Usage(CommandTest):
    def test_help_names_each_command_and_its_options(self):
        options = {
            "info": ["--backend", "--device", "--json", "--timeout"],
            "check": ["--backend", "--device", "--json", "--timeout"],
            "replay": ["FILE", "--backend", "--budget", "--slabs", "--no-driver", "--json"],
            "report": ["FILE", "--output", "--json"],
            "bench": ["--backend", "--quick", "--output", "--kernel", "--json"],
        }
        overview = self.run_command("--help").stdout
        for command, names in options.items():
            self.assertIn(command, overview)
            text = self.run_command(command, "--help").stdout
            for name in names:
                self.assertIn(name, text)

    def test_wrong_usage_exits_with_two(self):
        self.expect_error("subcommand", status=2)
        self.expect_error("FILE", "replay", status=2)
        self.expect_error("--colour", "info", "--colour", status=2)
        self.expect_error("--device needs", "info", "--device", status=2)
        self.expect_error("'1x' is not a number", "info", "--device=1x", status=2)
        self.expect_error("from 1 to", "info", "--timeout", "0", status=2)
        self.expect_error("b.csv", "report", "a.csv", "b.csv", status=2)
        self.expect_error("-x was not", "info", "-xy", status=2)
        self.expect_error("neither true", "info", "--json=perhaps", status=2)

    def test_a_flag_may_have_a_value_and_a_number_a_sign_or_base(self):
        for flag, device, is_json in (("--json=true", "+0", True), ("--json=OFF", "0x0", False)):
            text = self.run_command("info", "--backend=cpu", "--device", device, flag).stdout
            self.assertEqual(text.startswith("{"), is_json)

    def test_a_wrong_backend_or_device_is_named(self):
        trace = self.write("t.csv", TAGGED)
        for command in (["info"], ["check"], ["replay", trace], ["bench", "--quick"]):
            self.expect_error("voodoo", *command, "--backend", "voodoo")
            self.expect_error("99", *command, "--backend", "cpu", "--device", "99")


class Info(CommandTest):
    def test_each_backend_has_devices_or_a_reason(self):
        backends = self.run_json("info")["backends"]
        self.assertEqual(len(backends), 4)
        for backend in backends:
            self.assertEqual(backend["available"], bool(backend["devices"]))
            self.assertTrue(backend["available"] or backend["reason"])

    def test_the_text_names_the_device(self):
        (backend,) = self.run_json("info", "--backend", "cpu")["backends"]
        self.assertGreater(backend["devices"][0]["total_memory"], 0)
        text = self.run_command("info", "--backend", "cpu").stdout
        self.assertIn(backend["devices"][0]["name"], text)


class Replay(CommandTest):
    def replay(self, text, *options):
        return ["replay", self.write("t.csv", text), "--backend", "cpu", *options]

    def test_gives_the_peaks_and_the_times(self):
        result = self.run_json(*self.replay(TAGGED))
        self.assertEqual((result["events"], result["peak_live_bytes"]), (7, 22 * MIB))
        self.assertGreaterEqual(result["peak_reserved_bytes"], 22 * MIB)
        self.assertGreater(result["ns_per_event"], 0)
        self.assertGreater(result["driver_ns_per_event"], 0)
        self.assertIn("7 events", self.run_command(*self.replay(TAGGED)).stdout)

    def test_slabs_cannot_join_two_holes(self):
        sizes = {1: 100 * MIB, 2: 100 * MIB, 3: 4 * MIB, 4: 200 * MIB}
        steps = [("alloc", 1), ("alloc", 2), ("free", 1), ("alloc", 3), ("free", 2), ("alloc", 4)]
        trace = "op,id,bytes,stream\n" + "".join(f"{op},{i},{sizes[i]},0\n" for op, i in steps)
        peaks = [
            self.run_json(*self.replay(trace, "--no-driver", *flags))["peak_reserved_bytes"]
            for flags in ([], ["--slabs"])
        ]
        self.assertLess(peaks[0] + 64 * MIB, peaks[1])

    def test_keeps_within_a_budget_or_names_the_event_that_cannot(self):
        result = self.run_json(*self.replay(TAGGED, "--budget", "24M", "--no-driver"))
        self.assertLessEqual(result["peak_reserved_bytes"], 24 * MIB)
        self.assertIsNone(result["driver_ns_per_event"])
        self.expect_error("event 3", *self.replay(TAGGED, "--budget", "16M"))
        self.expect_error("plenty", *self.replay(TAGGED, "--budget", "plenty"))

    def test_reads_an_rmm_log(self):
        result = self.run_json(*self.replay(RMM_LOG))
        self.assertEqual((result["events"], result["peak_live_bytes"]), (3, 5096))
        self.assertIn("had failed", self.run_command(*self.replay(RMM_LOG)).stderr)

    def test_a_bad_file_gives_its_name_and_line(self):
        self.expect_error("t.csv:4: bytes", *self.replay(TAGGED.replace("3,8388608", "3,many")))
        self.expect_error("absent.csv", "replay", "absent.csv")
