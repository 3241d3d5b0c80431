"""Uses DrvGPU the ways that it is shipped, outside the checkout.

Usage: test_package.py BUILD_DIR [unittest arguments]
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from ctypes.util import find_library
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
BUILD = Path(sys.argv.pop(1)).resolve()
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Werror"]
CUDA = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parent.parent


def run(*command, stdin=None, **environment):
    result = subprocess.run(
        [str(word) for word in command],
        input=stdin,
        env=os.environ | {"DRVGPU_BACKEND": "cpu"} | environment,
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        raise AssertionError(f"{command} failed:\n{result.stdout}{result.stderr}")
    return result.stdout + result.stderr


def in_parallel(function, items):
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(function, items))


class Package(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.work = Path(tempfile.mkdtemp())
        cls.addClassCleanup(shutil.rmtree, cls.work)
        run("cmake", "--install", BUILD, "--prefix", cls.work / "installed")
        cls.prefix = (cls.work / "installed").rename(cls.work / "moved here")
        cls.libraries = next(cls.prefix.rglob("pkgconfig")).parent
        cls.consumer = shutil.copytree(SOURCE / "tests/package/consumer", cls.work / "consumer")
        for name in ("basic_allocation.cpp", "example.hpp"):
            shutil.copy(SOURCE / "examples" / name, cls.consumer)

    def require(self, present, what):
        if not present:
            self.assertNotIn("CI", os.environ, f"{what} is missing")
            self.skipTest(f"{what} is missing")

    def build_consumer(self, name, *options):
        folder = self.work / name
        log = run("cmake", "-S", self.consumer, "-B", folder, *options)
        run("cmake", "--build", folder, "--parallel", len(os.sched_getaffinity(0)))
        self.assertIn("4 KiB", run(folder / "app"))
        return folder, log

    def test_a_moved_prefix_serves_find_package_and_the_command(self):
        folder, _ = self.build_consumer("found", f"-DCMAKE_PREFIX_PATH={self.prefix}")
        if any(self.libraries.glob("libdrvgpu.so*")):
            self.assertRegex(run("readelf", "-d", folder / "app"), r"libdrvgpu\.so\.\d+\.\d+\]")
        if (BUILD / "bin/drvgpu").exists():
            self.assertIn("CPU", run(self.prefix / "bin/drvgpu", "info"))

    def test_pkg_config_serves_each_compiler_and_standard(self):
        self.require(shutil.which("pkg-config"), "pkg-config")
        link = self.work / "link"
        link.symlink_to(self.prefix)
        search = str(link / self.libraries.relative_to(self.prefix) / "pkgconfig")
        flags = shlex.split(
            run("pkg-config", "--cflags", "--libs", "drvgpu", PKG_CONFIG_PATH=search)
        )
        clang = shutil.which("clang++-19") or shutil.which("clang++")
        compilers = [["g++", *WARNINGS, *flags]]
        compilers += [[clang, *WARNINGS, *flags]] if clang else []
        if (CUDA / "bin/nvcc").exists():
            plain = [flag for flag in flags if flag != "-pthread"]
            compilers.append([CUDA / "bin/nvcc", "-x", "cu", "-Werror=all-warnings", *plain])

        def build(job):
            (compiler, *options), standard = job
            program = self.work / f"{Path(compiler).name}-{standard}"
            libraries = [option for option in options if option.startswith("-l")]
            options = [option for option in options if option not in libraries]
            source = self.consumer / "basic_allocation.cpp"
            run(compiler, f"-std=c++{standard}", *options, source, "-o", program, *libraries)
            return run(program, LD_LIBRARY_PATH=str(self.libraries))

        for output in in_parallel(build, [(c, s) for c in compilers for s in (17, 20)]):
            self.assertIn("4 KiB", output)
        self.require(clang, "clang++")

    def test_fetch_content_builds_only_a_static_library_with_no_sdk_at_all(self):
        self.require(shutil.which("git"), "git")
        origin = self.work / "origin"
        shutil.copytree(SOURCE, origin, ignore=shutil.ignore_patterns("build", ".*", "traces"))
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init", "-b", "main"], ["add", "."], [*identity, "commit", "-m", "copy"]):
            run("git", "-C", origin, *step)
        folder, log = self.build_consumer(
            "fetched",
            f"-DDRVGPU_URL={origin.as_uri()}",
            "-DCMAKE_UNITY_BUILD=ON",
            "-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON",
            f"-DCMAKE_FIND_ROOT_PATH={self.work}",
            "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY",
        )
        for backend in ("OpenCL", "CUDA", "HIP"):
            self.assertEqual(log.count(f"leaving out the {backend} backend"), 1)
        built = {path.name for path in (folder / "_deps/drvgpu-build").rglob("*drvgpu*")}
        self.assertEqual(built, {"libdrvgpu.a"})
        self.require(find_library("OpenCL"), "the OpenCL loader")
        self.assertIn("the OpenCL runtime is installed", run(folder / "app", DRVGPU_BACKEND="auto"))

    def test_the_debian_package_holds_a_working_library(self):
        self.require(shutil.which("dpkg-deb"), "dpkg-deb")
        run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", self.work / "packages")
        (package,) = (self.work / "packages").glob("drvgpu_*.deb")
        run("dpkg-deb", "--extract", package, self.work / "root")
        self.build_consumer("packaged", f"-DCMAKE_PREFIX_PATH={self.work / 'root/usr'}")

    def compile_headers(self, headers, *options):
        text = "".join(f"#include <{header}>\n" for header in headers)
        command = ["g++", "-std=c++17", "-fsyntax-only", *WARNINGS, f"-I{self.prefix}/include"]
        return run(*command, *options, "-xc++", "-", stdin=text)

    def test_each_header_compiles_alone_and_only_interop_needs_an_sdk(self):
        root = self.prefix / "include"
        headers = [p.relative_to(root) for p in root.rglob("*.hpp") if "interop" not in p.parts]
        self.assertGreater(len(headers), 30)
        for included in in_parallel(lambda name: self.compile_headers([name], "-H"), headers):
            self.assertNotRegex(included, r"/(CL|hip|cuda)/")

    def test_each_shipped_source_compiles_without_its_neighbours_in_a_unity_build(self):
        database = BUILD / "compile_commands.json"
        self.require(database.exists(), "the compilation database")
        commands = []
        for entry in json.loads(database.read_text()):
            unit = Path(entry["file"])
            words = shlex.split(entry["command"])
            sources = re.findall(r'#include "(/.*\.cpp)"', unit.read_text()) or [unit]
            for source in map(Path, sources):
                if {SOURCE / "src", SOURCE / "backends"} & set(source.parents):
                    commands.append([*words[: words.index("-o")], "-fsyntax-only", source])
        self.assertGreater(len(commands), 40)
        self.assertEqual(set(in_parallel(lambda command: run(*command), commands)), {""})

    def test_each_interop_header_compiles_alone(self):
        """With the flags of the build's own programs, which say where each library is."""
        options = {"-isystem" + str(CUDA / folder) for folder in ("include", "include/cccl")}
        database = BUILD / "compile_commands.json"
        self.require(database.exists(), "the compilation database")
        options |= set(re.findall(r"-isystem ?/\S+", database.read_text()))
        options = [option.replace(" ", "") for option in sorted(options)]
        options += [
            "-DCL_TARGET_OPENCL_VERSION=300",
            "-D__HIP_PLATFORM_AMD__",
            "-DOMPI_SKIP_MPICXX",
        ]
        options += ["-DLIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE"]

        def has_its_library(path):
            try:
                self.compile_headers([f"DrvGPU/interop/{path.name}"], *options)
            except AssertionError as error:
                self.assertRegex(str(error), r"fatal error: (?!DrvGPU)\S+: No such file")
                return False
            return True

        headers = list((self.prefix / "include/DrvGPU/interop").iterdir())
        self.require(all(in_parallel(has_its_library, headers)), "an interop header's library")

    def test_the_headers_get_on_with_the_vendors_and_with_xlib(self):
        options = ["-DCL_TARGET_OPENCL_VERSION=300", "-D__HIP_PLATFORM_AMD__", "-isystem"]
        options += [CUDA / "include"]
        pairs = {"CL/cl.h": "opencl", "cuda_runtime.h": "cuda", "hip/hip_runtime_api.h": "hip"}
        pairs["X11/Xlib.h"] = "device_guard"
        orders = []
        for other, interop in pairs.items():
            if any((root / other).exists() for root in (Path("/usr/include"), CUDA / "include")):
                ours = [f"DrvGPU/interop/{interop}.hpp", "DrvGPU/drv_gpu.hpp"]
                orders += [[other, *ours], [ours[1], other], ours]
        self.require(len(orders) >= 9, "OpenCL's, HIP's or Xlib's header")
        for output in in_parallel(lambda order: self.compile_headers(order, *options), orders):
            self.assertEqual(output, "")


if __name__ == "__main__":
    unittest.main()
