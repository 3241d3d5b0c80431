"""Opens both pages in headless Chromium, and looks at the document that their scripts build."""

import csv
import io
import os
import re
import shutil
import subprocess
import unittest
from html.parser import HTMLParser

from support import TAGGED, TRACES, V2, CommandTest, make_wasteful_trace

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
HOSTILE = [
    "</script><script>document.body.remove()</script>",
    '<img src="x" onerror="document.body.remove()">',
    "<!-- <b>bold</b> &amp;",
    "/* data */ /* script */",
    "=1+1",
]


class Document(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements = []
        self.texts = []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.cdata_elem is None:
            self.texts.append(data)

    def find(self, name):
        return [attributes for tag, attributes in self.elements if tag == name]


@unittest.skipUnless(CHROMIUM or os.environ.get("CI") == "true", "Chromium is not installed")
class Pages(CommandTest):
    def open_page(self, name, actions=""):
        """`actions` is a script that does what a reader would, once the page is drawn."""
        self.assertIsNotNone(CHROMIUM, "CI needs Chromium")
        source = self.read(name)
        namespaces = {"http://www.w3.org/2000/svg"}
        self.assertEqual(set(re.findall(r"\w+://[^\"'\s)]+", source)), namespaces)
        self.write("opened.html", source.replace("</body>", f"<script>{actions}</script></body>"))
        run = subprocess.run(
            [
                CHROMIUM,
                "--headless",
                "--no-sandbox",  # It cannot start one as root, or in most containers.
                "--disable-gpu",
                "--disable-dev-shm-usage",
                "--disable-background-networking",
                "--host-resolver-rules=MAP * ~NOTFOUND",
                f"--user-data-dir={self.folder / 'browser'}",
                "--enable-logging=stderr",
                "--dump-dom",
                (self.folder / "opened.html").as_uri(),
            ],
            capture_output=True,
            encoding="utf-8",
            timeout=300,
            check=True,
        )
        self.assertEqual([line for line in run.stderr.splitlines() if ":CONSOLE" in line], [])
        page = Document(run.stdout)
        self.assertEqual(page.find("body"), [{"data-state": "drawn"}])
        self.assertEqual(len(page.find("script")), 3)
        for _, attributes in page.elements:
            self.assertFalse({"src", "href"} & attributes.keys())
        shown = " ".join(page.texts) + str(page.elements)
        self.assertNotRegex(shown, r"NaN|Infinity|undefined|\[object")
        return page

    def open_report(self, text, actions=""):
        self.run_command("report", self.write("t.csv", text))
        return self.open_page("t.html", actions)

    def test_a_script_error_would_be_seen(self):
        with self.assertRaisesRegex(AssertionError, "noSuchFunction"):
            self.open_report(TAGGED, "noSuchFunction()")

    def test_a_report_shows_each_part_and_changes_its_axis(self):
        page = self.open_report(TAGGED, 'document.querySelector("button").click()')
        for text in ("peak 22 MiB", "weights", "1 hole, largest 4 MiB", "never freed", "events"):
            self.assertIn(text, page.texts)
        self.assertEqual(len(page.find("svg")), 5)

    def test_a_report_has_findings_both_sides_and_copies_and_stacks_by_pool(self):
        page = self.open_report(
            make_wasteful_trace(), 'document.querySelectorAll("button")[1].click()'
        )
        for text in (
            "Pageable copies could be pinned",
            "Host memory, pinned and pageable",
            "Peak reserved (simulated)",
            "model",
            "Stack by tag",
            "pageable to device, staged",
            "the link: 50 GB/s",
            "20.0%",
        ):
            self.assertIn(text, page.texts)
        self.assertEqual(len(page.find("polygon")), 2 + 1)

    def test_a_report_of_copies_that_lack_a_time_a_link_or_bytes(self):
        rows = ["copy,,9,0,,,,,direct,pinned,device,,", "copy,,0,0,,,,,staged,file,device,5,"]
        page = self.open_report(V2 + "\n".join([*rows, "copy,,9,0,,,,,direct,device,pinned,5,\n"]))
        self.assertIn("The trace gives no speed for a link between host and device.", page.texts)

    def test_a_report_shows_what_the_recorded_allocator_reserved(self):
        page = self.open_report(
            f"# allocator: {HOSTILE[1]}\nop,id,bytes,stream,reserved_bytes\nalloc,1,9,0,{1 << 30}\n"
        )
        self.assertIn(f"reserved by {HOSTILE[1]} (recorded)", page.texts)
        self.assertIn("1 GiB", page.texts)

    def test_a_report_of_a_real_trace_and_of_an_empty_one(self):
        self.assertIn("By size", self.open_report((TRACES / "llm_decode.csv").read_text()).texts)
        page = self.open_report("op,id,bytes,stream\n")
        self.assertIn("The trace allocates no memory.", page.texts)

    def test_tags_stay_text(self):
        text = io.StringIO("op,id,bytes,stream,tag\n")
        text.seek(0, io.SEEK_END)
        csv.writer(text).writerows(["alloc", i, 100, 0, tag] for i, tag in enumerate(HOSTILE))
        page = self.open_report(text.getvalue())
        for tag in HOSTILE:
            self.assertIn(tag, page.texts)
        self.assertEqual(page.find("img") + page.find("b"), [])

    def test_a_quick_bench_says_that_it_has_no_profile(self):
        result = self.run_json("bench", "--backend", "cpu", "--quick", "-o", "b.html")
        page = self.open_page("b.html")
        self.assertIn(f"The profile was skipped: {result['profile']['skipped']}.", page.texts)
        self.assertIn("Device from pageable, upload", page.texts)
        self.assertIn("This device is not a GPU: these figures are a CPU's.", page.texts)
        self.assertEqual(
            [text for text in page.texts if "speed-up" in text or "\u00d7" in text], []
        )

    def test_the_profile_and_kernels_on_its_roofline(self):
        self.require_backend("opencl")
        options = ["--kernel", "ns::copy:1e6:1e9:2", "--kernel", f"{HOSTILE[0]}:1e12:1e6:4"]
        # The budget keeps the run short.
        profile = self.run_json(
            "bench", "--backend", "opencl", "-o", "b.html", *options, DRVGPU_BUDGET="64M"
        )["profile"]
        keys = "latency working_set occupancy access layout transpose reduction fusion arithmetic"
        self.assertEqual(list(profile["groups"]), keys.split())
        for group in profile["groups"].values():
            self.assertGreater(min(row["value"] for row in group["results"]), 0)
        roofline = profile["roofline"]
        copy, dense = roofline["kernels"]
        self.assertEqual((copy["name"], copy["bound"]), ("ns::copy", "memory"))
        self.assertAlmostEqual(copy["share_of_roof"], 0.5 / roofline["gb_per_s"])
        self.assertEqual(dense["bound"], "compute")
        self.assertAlmostEqual(dense["share_of_roof"], 250 / roofline["gflop_per_s"])

        page = self.open_page(
            "b.html",
            """const typed = { kernel: "typed in", flops: 6e9, bytes: 8e9, seconds: 0.125 };
               for (const name in typed) document.forms[0].elements[name].value = typed[name];
               document.forms[0].requestSubmit();""",
        )
        for group in list(profile["groups"].values())[:-1]:
            self.assertIn(group["title"], page.texts)
        self.assertIn(HOSTILE[0], page.texts)
        row = len(page.texts) - page.texts[::-1].index("typed in")
        self.assertEqual(page.texts[row : row + 2], ["0.75", "48"])
