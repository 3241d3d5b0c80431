"""Usage: test_profiled.py PROGRAM PROFILER VARIABLE... Each variable attaches the profiler."""

import os
import subprocess
import sys
import unittest

PROGRAM, PROFILER, *VARIABLES = sys.argv[1:]


class Ranges(unittest.TestCase):
    def check(self, variable):
        output = subprocess.check_output(
            [PROGRAM], env=os.environ | {variable: PROFILER}, text=True
        )
        steps, running, ended = {}, {}, []
        for line in output.splitlines():
            word, key, *name = line.split(" ", 2)
            if word == "step":
                begun = steps[key] = []
            elif word == "begin":
                running[key] = name[0].removeprefix("DrvGPU: ")
                begun.append(running[key])
            else:
                ended.append(running.pop(key))
        self.assertEqual(running, {})
        self.assertEqual(ended[:2], ["tag 100%s", "tag second"])
        self.assertEqual((steps["miss"], steps["hit"]), (["grow"], []))
        self.assertIn("staged upload", steps["upload"])
        self.assertEqual(steps["wait"], ["wait for an event", "wait for the device"])
        self.assertIn("staged download", steps["download"])
        self.assertIn("trim", steps["trim"])

    def test_each_reaches_the_profiler_and_ends(self):
        for variable in VARIABLES:
            with self.subTest(variable):
                self.check(variable)


unittest.main(argv=sys.argv[:1])
