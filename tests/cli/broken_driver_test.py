"""The commands on an OpenCL driver that misbehaves: see broken_opencl.cpp."""

import json
import os

from support import TAGGED, CommandTest, get_checks

LIBRARY = os.path.abspath(os.environ["DRVGPU_BROKEN_OPENCL"])
FIRST_DEVICE = ("--backend", "opencl", "--device", "0")


class BrokenDriverTest(CommandTest):
    def setUp(self):
        super().setUp()
        self.require_backend("opencl")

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

    def test_a_device_name_stays_text(self):
        for command in ("info", "check"):
            text = self.run_broken("name", command, *FIRST_DEVICE).stdout
            self.assertIn('a"},??[2J\ufffd\\z', text)
            self.assertNotIn("\x1b", text)


class Check(BrokenDriverTest):
    def check(self, way, *options):
        result = self.run_broken(way, "check", "--json", *FIRST_DEVICE, *options, status=1)
        report = json.loads(result.stdout)
        (device,) = report["backends"][0]["devices"]
        self.assertEqual(report["faults"], len(get_checks(device, "failed")))
        return device

    def test_a_lost_byte_is_found_and_placed(self):
        text = self.run_broken("lose a byte", "check", *FIRST_DEVICE, status=1).stdout
        self.assertIn(
            "  FAILED copy/on the device: Device to Device: "
            "1 of 5121 bytes wrong, the first at offset 5119 ",
            text,
        )
        self.assertRegex(text, r"\n\d+ faults found")

    def test_ignored_waits_fail_the_rules_between_streams(self):
        (backend,) = self.run_json("info", *FIRST_DEVICE)["backends"]
        if "PoCL" not in backend["devices"][0]["architecture"]:
            self.skipTest("only PoCL is known to let one queue's copy overtake another's")
        device = self.check("ignore waits")
        failed = get_checks(device, "failed")
        for name in (
            "Stream::WaitFor",
            "taking from a stream",
            "taking from the default stream",
            "read after write",
            "write after write",
            "write after read",
            "reuse after Free",
            "reuse of a taken buffer",
            "an event outlives its stream",
        ):
            self.assertIn("bytes wrong", failed.get(f"order/{name}", ""), name)
        self.assertIn("order/within a stream", get_checks(device, "passed"))
        self.assertIn("order/Event::Wait", get_checks(device, "passed"))

    def test_a_driver_error_is_quoted(self):
        failed = get_checks(self.check("refuse a copy"), "failed")
        self.assertIn("clEnqueueCopyBuffer", failed["copy/on the device"])

    def test_a_crash_costs_one_check(self):
        device = self.check("crash in a pitched copy")
        self.assertEqual(list(get_checks(device, "failed")), ["copy/pitched"])
        self.assertIn("crashed (signal 11", get_checks(device, "failed")["copy/pitched"])
        self.assertIn("device/close", get_checks(device, "passed"))

    def test_a_device_that_keeps_crashing_is_given_up_and_the_next_is_checked(self):
        result = self.run_broken("crash in a copy", "check", status=1, TMPDIR=str(self.folder))
        self.assertRegex(result.stdout, r"not run: .*: earlier checks kept crashing\n(.*\n)*CPU 0")
        self.assertEqual(list(self.folder.glob("drvgpu*")), [])

    def test_a_hang_ends_the_checks_of_its_device(self):
        device = self.check("hang in a copy", "--timeout", "08")
        (detail,) = get_checks(device, "failed").values()
        self.assertIn("gave no answer in 8 s", detail)
        self.assertEqual(get_checks(device, "not run")["device/close"], "an earlier check hung")

    def test_a_driver_that_cannot_list_its_devices_is_a_fault(self):
        text = self.run_broken("abort", "check", "--backend", "opencl", status=1).stdout
        self.assertIn("OpenCL: FAILED: the driver crashed", text)
        self.assertIn("1 fault found", text)

    def test_a_device_that_does_not_open_is_one_fault(self):
        device = self.check("refuse a context")
        self.assertEqual(list(get_checks(device, "failed")), ["device/open"])
        self.assertEqual(get_checks(device, "passed"), {})


class OtherBackends(BrokenDriverTest):
    def test_a_replay_on_the_cpu_does_not_load_the_driver(self):
        replay = ["replay", self.write("t.csv", TAGGED), "--backend", "cpu"]
        self.assertIn("these figures are a CPU's", self.run_broken("abort", *replay).stdout)
