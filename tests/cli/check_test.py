"""`check` on healthy drivers. broken_driver_test.py has the faults that it must find."""

from support import CommandTest, get_checks


class Check(CommandTest):
    def check(self, backend, **variables):
        self.require_backend(backend)
        report = self.run_json("check", "--backend", backend, "--device", "0", **variables)
        self.assertEqual(report["faults"], 0)
        (device,) = report["backends"][0]["devices"]
        self.assertEqual(report["gpu_checked"], device["is_gpu"])
        passed = get_checks(device, "passed")
        for name in device["memory_types"]:
            self.assertIn(f"memory/{name}", passed)
        for name in ("pageable", "staged", "pinned", "on the device", "pitched", "batched"):
            self.assertIn(f"copy/{name}", passed)
        self.assertTrue(all(get_checks(device, "not applicable").values()))
        return device

    def test_cuda(self):
        self.check("cuda")

    def test_hip(self):
        self.check("hip")

    def test_opencl_with_a_second_device(self):
        device = self.check("opencl", POCL_DEVICES="pthread pthread")
        self.assertTrue(any(name.startswith("libOpenCL.so") for name in device["libraries"]))
        passed = get_checks(device, "passed")
        self.assertIn("copy/relayed", passed)
        self.assertIn("order/Event::Wait", passed)
        if "PoCL" in device["architecture"]:
            self.assertIn("copy/to the next device", passed)

    def test_opencl_with_coarse_grain_memory(self):
        device = self.check("opencl", DRVGPU_OPENCL_SVM="coarse")
        self.assertIn("memory/fine-grain SVM", get_checks(device, "not applicable"))

    def test_no_order_check_passes_where_no_work_is_pending(self):
        device = self.check("cpu")
        statuses = {check["status"] for check in device["checks"] if check["group"] == "order"}
        self.assertEqual(statuses, {"not applicable"})

    def test_the_settings_of_the_pool_and_of_copies_cause_no_fault(self):
        settings = {"BUDGET": "1M", "CHECK": "1", "POOL": "0", "COPY_THREADS": "0", "STAGING": "0"}
        self.check("cpu", **{f"DRVGPU_{name}": value for name, value in settings.items()})

    def test_files_leave_nothing_behind_and_need_a_folder(self):
        self.assertIn("copy/files", get_checks(self.check("cpu", TMPDIR=self.folder), "passed"))
        self.assertEqual(list(self.folder.iterdir()), [])
        device = self.check("cpu", TMPDIR=self.folder / "absent")
        self.assertIn("TMPDIR", get_checks(device, "not applicable")["copy/files"])

    def test_the_text_is_short_and_says_what_was_not_checked(self):
        text = self.run_command("check", "--backend", "cpu").stdout
        self.assertIn(self.run_command("--version").stdout.split()[1], text)
        self.assertRegex(text, r"not applicable: \d+ order checks: .* leaves no work pending")
        self.assertTrue(text.endswith("No faults found. No GPU was checked.\n"))
        self.assertLess(text.count("\n"), 12)
