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
HEADERS_OF_0_1 = {
    ".": "drv_gpu version",
    "core": """abilities allocation backend_type backends device_info errors event i_backend
        memory_kinds native_handles queue sizes stream""",
    "diagnostics": "statistics tags",
    "interop": "cuda cuda_memory_resource device_guard dlpack hip mpi opencl thrust",
    "memory": """advisor arena buffer buffer_view copy device_access external_cl_buffer_adapter
        external_pointer_adapter gpu_buffer host_registration i_memory_buffer images managed
        memory_manager memory_options memory_type migration pipeline pitched_buffer place
        svm_buffer svm_capabilities""",
    "transfer": "transfer_options",
}
# One rank that starts no daemon and uses no network, whoever runs the tests.
LONE_MPI_RANK = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_ess_singleton_isolated": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self",
}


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


def find_interop_libraries():
    """The flags to compile and to link with, by library; None for a library that is missing."""

    def has(header):
        return any((root / header).exists() for root in (Path("/usr/include"), CUDA / "include"))

    found = dict.fromkeys(["OPENCL", "HIP", "DLPACK", "MPI", "CUDA"])
    toolkit = [f"-isystem{CUDA / folder}" for folder in ("include", "include/cccl")]
    if has("CL/cl.h") and (loader := find_library("OpenCL")):
        headers = [] if Path("/usr/include/CL").exists() else toolkit
        found["OPENCL"] = ["-DCL_TARGET_OPENCL_VERSION=300", *headers], [f"-l:{loader}"]
    if has("hip/hip_runtime_api.h"):
        found["HIP"] = ["-D__HIP_PLATFORM_AMD__"], []
    # The build may have found PyTorch's header, which has the versioned tensor.
    newer = re.findall(r"NEW_DLPACK_INCLUDE_DIR:\w+=(/.*)", (BUILD / "CMakeCache.txt").read_text())
    if newer or has("dlpack/dlpack.h"):
        found["DLPACK"] = [f"-isystem{folder}" for folder in newer], []
    if shutil.which("pkg-config") and subprocess.call(["pkg-config", "--exists", "ompi-c"]) == 0:
        folders = shlex.split(run("pkg-config", "--cflags-only-I", "ompi-c"))
        headers = [folder.replace("-I", "-isystem", 1) for folder in folders]
        libraries = shlex.split(run("pkg-config", "--libs", "ompi-c"))
        found["MPI"] = ["-DOMPI_SKIP_MPICXX", *headers], libraries
    if has("cuda/memory_resource") or has("cccl/cuda/memory_resource"):
        libraries = [f"-L{CUDA / 'lib64'}", "-lcudart_static", "-lrt"]
        found["CUDA"] = ["-DLIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE", *toolkit], libraries
    return found


class Package(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.work = Path(tempfile.mkdtemp())
        cls.addClassCleanup(shutil.rmtree, cls.work)
        run("cmake", "--install", BUILD, "--prefix", cls.work / "installed")
        cls.prefix = (cls.work / "installed").rename(cls.work / "moved here")
        cls.libraries = next(cls.prefix.rglob("pkgconfig")).parent
        cls.consumer = shutil.copytree(SOURCE / "tests/package/consumer", cls.work / "consumer")
        for name in (
            "basic_allocation.cpp",
            "example.hpp",
            "quickstart.cu",
            "quickstart_opencl.cpp",
        ):
            shutil.copy(SOURCE / "examples" / name, cls.consumer)

    def require(self, present, what):
        if not present:
            self.assertFalse("CI" in os.environ, f"{what} is missing")
            self.skipTest(f"{what} is missing")

    def build_consumer(self, name, *options):
        folder = self.work / name
        log = run("cmake", "-S", self.consumer, "-B", folder, *options)
        run("cmake", "--build", folder, "--parallel", len(os.sched_getaffinity(0)))
        self.assertIn("4 KiB", run(folder / "app"))
        return folder, log

    def run_quickstarts(self, name, *options):
        """Builds the README's example for CUDA and OpenCL, and runs it where there is a device."""
        programs = {}
        if (CUDA / "bin/nvcc").exists():
            options += (f"-DCMAKE_CUDA_COMPILER={CUDA}/bin/nvcc", "-DCMAKE_CUDA_ARCHITECTURES=75")
            programs["cuda"] = "quickstart"
        if opencl := find_interop_libraries()["OPENCL"]:
            options += (f"-DOPENCL_FLAGS={';'.join(opencl[0])}", f"-DOPENCL_LOADER={opencl[1][0]}")
            programs["opencl"] = "quickstart_opencl"
        folder, _ = self.build_consumer(name, *options)
        required = os.environ.get("DRVGPU_TEST_REQUIRE", "").lower().split(",")
        self.assertLessEqual({"cuda", "opencl"} & set(required), set(programs))
        for backend, program in programs.items():
            with self.subTest(backend):
                result = subprocess.run([folder / program], capture_output=True, text=True)
                if "is not available" in result.stderr and backend not in required:
                    self.skipTest(result.stderr.strip())
                self.assertEqual((result.returncode, result.stdout), (0, "42\n"), result.stderr)
        return folder

    def make_repository(self):
        self.require(shutil.which("git"), "git")
        origin = self.work / "origin"
        if not origin.exists():
            shutil.copytree(SOURCE, origin, ignore=shutil.ignore_patterns("build", ".*", "traces"))
            identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
            for step in (["init", "-b", "main"], ["add", "."], [*identity, "commit", "-m", "copy"]):
                run("git", "-C", origin, *step)
        return [f"-DDRVGPU_URL={origin.as_uri()}", "-DCMAKE_UNITY_BUILD=ON"]

    def test_the_guide_leads_to_a_report_of_its_three_mistakes(self):
        self.require((BUILD / "bin/drvgpu").exists(), "the command")
        program, trace = self.work / "guide", self.work / "run.csv"
        source = shutil.copy(SOURCE / "examples/guide.cpp", self.work)
        paths = [f"-I{self.prefix}/include", f"-L{self.libraries}"]
        run("g++", "-std=c++17", source, *paths, "-ldrvgpu", "-o", program)
        tags = run(program, LD_LIBRARY_PATH=str(self.libraries), DRVGPU_TRACE=str(trace))
        self.assertIn("history", tags)
        report = run(self.prefix / "bin/drvgpu", "report", trace, "-o", self.work / "run.html")
        for tag in ("history", "frames", "settings"):
            self.assertIn(f"tagged '{tag}'", report)

    def test_a_moved_prefix_serves_find_package_and_the_command(self):
        folder = self.run_quickstarts("found", f"-DCMAKE_PREFIX_PATH={self.prefix}")
        if any(self.libraries.glob("libdrvgpu.so*")):
            self.assertRegex(run("readelf", "-d", folder / "app"), r"libdrvgpu\.so\.\d+\.\d+\]")
        if (BUILD / "bin/drvgpu").exists():
            self.assertIn("CPU", run(self.prefix / "bin/drvgpu", "info"))

    def test_the_examples_build_outside_the_tree_against_the_prefix(self):
        source = shutil.copytree(SOURCE / "examples", self.work / "examples")
        folder = self.work / "examples built"
        # With no build type nothing is optimised, and a virtual architecture needs no assembler.
        options = ["-DCMAKE_BUILD_TYPE=", "-DCMAKE_CUDA_ARCHITECTURES=75-virtual"]
        run("cmake", "-S", source, "-B", folder, f"-DCMAKE_PREFIX_PATH={self.prefix}", *options)
        run("cmake", "--build", folder, "--parallel", len(os.sched_getaffinity(0)))
        programs = folder / "bin"
        self.assertIn("4 KiB", run(programs / "basic_allocation"))

        names = {path.stem for path in source.rglob("*.c[pu]*") if "int main(" in path.read_text()}
        self.assertIn("zero_copy", names)
        names.remove("with_hipfft")  # It is never linked, since only hipFFT's headers are fetched.
        missing = sorted(names - {path.name for path in programs.iterdir()})
        self.assertEqual([name for name in missing if (BUILD / "bin" / name).exists()], [])
        self.require(not missing, f"a library of {', '.join(missing)}")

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

    def test_fetch_content_serves_the_quickstart(self):
        self.run_quickstarts("fetched whole", *self.make_repository())

    def test_fetch_content_builds_only_a_static_library_with_no_sdk_at_all(self):
        folder, log = self.build_consumer(
            "fetched",
            *self.make_repository(),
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
        self.run_quickstarts("packaged", f"-DCMAKE_PREFIX_PATH={self.work / 'root/usr'}")

    def test_the_program_of_version_0_1_includes_each_public_header_and_nothing_private(self):
        text = "".join(path.read_text() for path in (SOURCE / "tests/package/api_0_1").iterdir())
        included = re.findall(r'^#include "DrvGPU/(.*)\.hpp"', text, re.MULTILINE)
        public = {
            Path(folder, name) for folder, names in HEADERS_OF_0_1.items() for name in names.split()
        }
        self.assertEqual(set(map(Path, included)), public)
        self.assertNotRegex(text, r"\bdetail\b")

    def test_the_program_of_version_0_1_builds_and_passes_on_each_backend(self):
        folder = self.work / "api_0_1"
        folder.mkdir()
        interop = find_interop_libraries()
        flags = ["-std=c++17", "-O0", *WARNINGS, f"-I{self.prefix}/include"]
        libraries = [f"-L{self.libraries}", f"-Wl,-rpath,{self.libraries}", "-ldrvgpu"]
        for name, found in interop.items():
            if found:
                flags += [f"-DWITH_{name}", *found[0]]
                libraries += found[1]

        def build(source):
            run("g++", *flags, "-c", source, "-o", folder / f"{source.stem}.o")
            return folder / f"{source.stem}.o"

        objects = in_parallel(build, sorted((SOURCE / "tests/package/api_0_1").glob("*.cpp")))
        run("g++", *objects, "-o", folder / "app", *libraries, "-pthread", "-ldl")
        required = ["cpu", *os.environ.get("DRVGPU_TEST_REQUIRE", "").lower().split(",")]
        for backend in ("cpu", "opencl", "cuda", "hip"):
            with self.subTest(backend):
                result = subprocess.run(
                    [folder / "app", folder],
                    env=os.environ | LONE_MPI_RANK | {"DRVGPU_BACKEND": backend},
                    capture_output=True,
                    text=True,
                    timeout=120,
                )
                if result.returncode == 77 and backend not in required:
                    self.skipTest(result.stderr.strip())
                self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
                self.assertRegex(result.stdout, rf"(?i)0 of \d+ checks failed on {backend} ")
        for name, found in interop.items():
            with self.subTest(name):
                self.require(found, name)

    def test_the_library_exports_only_what_the_headers_name(self):
        library = self.libraries / "libdrvgpu.so"
        self.require(library.exists(), "a shared build")
        symbols = run("nm", "--dynamic", "--defined-only", "--demangle", "--just-symbols", library)
        headers = "".join(path.read_text() for path in self.prefix.rglob("*.h*"))
        known = set(re.findall(r"\w+", headers))
        self.assertGreater(len(symbols.splitlines()), 100)
        for symbol in symbols.splitlines():
            name = re.match(r"(?:[\w ]+ for )?(drv_gpu_lib::[\w:~]+|drvgpu_\w+$)", symbol)
            self.assertTrue(name and set(re.findall(r"\w+", name[1])) <= known, symbol)

    def compile_headers(self, headers, *options):
        text = "".join(f"#include <{header}>\n" for header in headers)
        command = ["g++", "-std=c++17", "-fsyntax-only", *WARNINGS, f"-I{self.prefix}/include"]
        return run(*command, *options, "-xc++", "-", stdin=text)

    def test_each_public_header_compiles_alone_and_only_interop_needs_an_sdk(self):
        root = self.prefix / "include"
        headers = [p.relative_to(root) for p in root.rglob("*.hpp")]
        headers = [path for path in headers if not {"interop", "detail"} & set(path.parts)]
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
        # RMM needs the CCCL that it comes with, which is newer than the toolkit's.
        newer = set(re.findall(r"-I(/\S+/rapids) ", database.read_text()))
        options = [f"-isystem{folder}" for folder in newer] + options
        options += [
            "-DCL_TARGET_OPENCL_VERSION=300",
            "-D__HIP_PLATFORM_AMD__",
            "-DOMPI_SKIP_MPICXX",
        ]
        options += ["-DLIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE"]

        def find_missing(path):
            try:
                self.compile_headers([f"DrvGPU/interop/{path.name}"], *options)
            except AssertionError as error:
                missing = re.findall(r"fatal error: (?!DrvGPU)(\S+): No such file", str(error))
                self.assertTrue(missing, error)
                return missing
            return []

        headers = list((self.prefix / "include/DrvGPU/interop").iterdir())
        missing = [name for names in in_parallel(find_missing, headers) for name in names]
        self.require(not missing, ", ".join(missing))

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
