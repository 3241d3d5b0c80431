"""`bench` without kernels. pages_test.py runs the profile, once, for its figures and its page."""

import json

from support import CommandTest


class Bench(CommandTest):
    def test_a_quick_run_gives_json_with_progress_beside_it(self):
        trace = self.write("run.csv", "a recording")
        run = self.run_command("bench", "--backend", "cpu", "--quick", "--json", DRVGPU_TRACE=trace)
        self.assertEqual(self.read(trace), "a recording")
        self.assertIn("measuring allocation", run.stderr)
        result = json.loads(run.stdout)
        self.assertIn("--quick", result["profile"]["skipped"])
        self.assertGreater(min(min(row["ns"], row["driver_ns"]) for row in result["allocation"]), 0)
        directions = {row["direction"] for row in result["copies"]}
        self.assertEqual(directions, {"upload", "download", "on device"})
        for row in result["copies"]:
            self.assertGreater(min(row["gb_per_s"], row["driver_gb_per_s"]), 0)

    def test_says_why_a_backend_has_no_profile(self):
        # The budget keeps the copies small.
        options = ["--backend", "cpu", "--kernel", "k:+1e9: 2.5:.001"]
        run = self.run_command("bench", *options, DRVGPU_BUDGET="64M")
        self.assertIn("driver GB/s", run.stdout)
        self.assertRegex(run.stdout, "profile was skipped: .* has no kernel compiler")
        self.assertIn("no roofline", run.stderr)

    def test_refuses_bad_options_before_it_measures(self):
        numbers = ("0", "-1", "3ms", "nan", "inf", "1e999", "1,5", "")
        for text in ("k", "k:1:2", ":1:2:3", *(f"k:1:2:{number}" for number in numbers)):
            errors = self.run_command("bench", "--kernel", text, status=1).stderr
            self.assertIn("NAME:FLOPS:BYTES:SECONDS", errors)
            self.assertNotIn("measuring", errors)
        self.expect_error("--quick", "bench", "--quick", "--kernel", "k:1:1:1", status=2)
        self.expect_error("no directory", "bench", "-o", "absent/b.html")
