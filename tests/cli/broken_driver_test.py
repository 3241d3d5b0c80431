"""The commands on an OpenCL driver that misbehaves: see broken_opencl.cpp."""

import json
import os

from support import TAGGED, CommandTest

LIBRARY = os.path.abspath(os.environ["DRVGPU_BROKEN_OPENCL"])


class BrokenDriverTest(CommandTest):
    def run_broken(self, way, *arguments, status=0, **variables):
        variables |= {"LD_PRELOAD": LIBRARY, "BROKEN_OPENCL": way}
        return self.run_command(*arguments, status=status, **variables)


class Info(BrokenDriverTest):
    def list_backends(self, way, *options):
        result = json.loads(self.run_broken(way, "info", "--json", *options).stdout)
        return {backend["name"]: backend for backend in result["backends"]}

    def test_a_driver_that_dies_costs_only_its_own_entry(self):
        healthy = self.list_backends("not at all")
        for way, reason in (("abort", "crashed (signal 6"), ("exit", "with status 0")):
            backends = self.list_backends(way)
            self.assertIn(reason, backends["OpenCL"]["reason"])
            self.assertFalse(backends["OpenCL"]["available"])
            self.assertEqual(backends | {"OpenCL": None}, healthy | {"OpenCL": None})
        text = self.run_broken("abort", "info").stdout
        self.assertRegex(text, r"\nOpenCL: absent: the driver crashed .*\nCPU\n  0: ")

    def test_a_driver_that_hangs_is_given_up(self):
        backends = self.list_backends("hang", "--timeout", "1")
        self.assertEqual(backends["OpenCL"]["reason"], "the driver gave no answer in 1 s")
        self.assertIn("CPU", backends)

    def test_a_broken_backend_that_is_named_is_an_error(self):
        result = self.run_broken("abort", "info", "--backend", "opencl", status=1)
        self.assertIn("OpenCL is not available: the driver crashed", result.stderr)

    def test_a_broken_automatic_choice_is_not_passed_off_as_another(self):
        text = self.run_broken("abort", "info", DRVGPU_BACKEND="opencl").stdout
        self.assertIn("The automatic choice meets a broken driver", text)
        result = self.run_broken("abort", "info", "--json", DRVGPU_BACKEND="opencl")
        self.assertIsNone(json.loads(result.stdout)["auto"])

    def test_what_a_driver_prints_stays_out_of_the_json(self):
        result = self.run_broken("chatter", "info", "--json")
        self.assertIn("greeting", result.stderr)
        self.assertEqual(len(json.loads(result.stdout)["backends"]), 4)


class OtherBackends(BrokenDriverTest):
    def test_a_replay_on_the_cpu_does_not_load_the_driver(self):
        replay = ["replay", self.write("t.csv", TAGGED), "--backend", "cpu"]
        self.assertIn("these figures are a CPU's", self.run_broken("abort", *replay).stdout)
