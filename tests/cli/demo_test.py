"""What the three commands of `make demo` claim, with a GPU and without."""

import re

from support import TAGGED, CommandTest

RATIO = re.compile(r"\dx\b|speed-up|faster")
# Reserved over live bytes compares the pool with nothing else.
FOOTPRINT = re.compile(r"reserved \([\d.]+x\)")


class Demo(CommandTest):
    def setUp(self):
        super().setUp()
        backends = self.run_json("info")["backends"]
        self.has_gpu = any(one["is_gpu"] for backend in backends for one in backend["devices"])
        self.replay = ["replay", self.write("t.csv", TAGGED)]

    def check_figures(self, *options):
        """Gives whether the device is a GPU."""
        is_gpu = self.run_json(*self.replay, *options)["is_gpu"]
        replay = self.run_command(*self.replay, *options).stdout
        # The budget keeps the copies small.
        bench = self.run_command("bench", "--quick", *options, DRVGPU_BUDGET="64M").stdout
        self.assertIn("driver ns", bench)
        if is_gpu:
            self.assertRegex(bench, r"speed-up\n.*\dx\n")
            self.assertNotIn("a CPU's", replay + bench)
            return True
        reason = "This device is not a GPU" if self.has_gpu else "No GPU was found"
        for text in (replay, bench):
            self.assertIn(f"{reason}: these figures are a CPU's", text)
            self.assertNotRegex(FOOTPRINT.sub("", text), RATIO)
        return False

    def test_info_says_that_there_is_no_gpu_only_if_no_backend_has_one(self):
        for options in ([], ["--backend", "cpu"]):
            text = self.run_command("info", *options).stdout
            self.assertEqual("No GPU was found" in text, not self.has_gpu)

    def test_the_automatic_choice_has_ratios_only_on_a_gpu(self):
        self.assertEqual(self.check_figures(), self.has_gpu)

    def test_the_cpu_backend_has_no_ratios(self):
        self.assertFalse(self.check_figures("--backend", "cpu"))
