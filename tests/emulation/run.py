"""Runs the kernel tests and `kiln check` on each CPU, and compares every digest with the host's."""

import argparse
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import bochs
import debian_archive
from bochs import Result

ROOT = Path(__file__).resolve().parents[2]
HOST_BUILD = ROOT / "build"
ARM_BUILD = ROOT / "build-aarch64"
ARM_SYSROOT = debian_archive.DEPS / "arm64"
ARM_PACKAGES = [
    *("libabsl-dev", "libabsl20220623", "libasmjit-dev", "libcpuinfo-dev", "libcpuinfo0"),
    *("libgtest-dev", "libgmock-dev"),
]
TIMEOUT_SECONDS = 900
CHECK = "check"  # Stands for `kiln check` among the test programs.
PROGRAMS = ("core_test", "jit_test", "storage_test", "ops_test", CHECK)
# The kernels for block-quantised weights multiply unsigned bytes, so they get the full range.
BOCHS_AMX_TESTS = (
    "SevenBit*",
    "*/narrow_amx",
    "*/byte_amx",
    "*QuantKernelTest.Extreme*",
    "*QuantKernelTest.ManyRows*",
)


@dataclass(frozen=True)
class Cpu:
    name: str
    isa: str  # What Kiln must choose there, unprompted.
    emulator: Literal["qemu-aarch64", "qemu-x86_64", "bochs"]
    model: str
    programs: Sequence[str] = ("jit_test", CHECK)
    # The tests of the ISAs that it includes are left to those ISAs' own CPUs, but for these.
    also: Sequence[str] = ()


# The slowest come first, so that the last to finish is a quick one.
CPUS = [
    Cpu("avx512", "avx512", "bochs", "corei7_skylake_x"),
    Cpu("avx512vnni", "avx512vnni", "bochs", "tigerlake"),
    Cpu("avxvnni", "avxvnni", "bochs", "arrow_lake"),
    Cpu("amx", "amx", "bochs", "sapphire_rapids"),
    Cpu("avx512bf16", "avx512bf16", "bochs", "sapphire_rapids"),
    Cpu("neon", "neon", "qemu-aarch64", "cortex-a53", PROGRAMS, also=["portable"]),
    Cpu("i8mm", "i8mm", "qemu-aarch64", "max"),
    Cpu("dotprod", "dotprod", "qemu-aarch64", "neoverse-n1"),
    Cpu("avx2", "avx2", "qemu-x86_64", "Haswell"),
    Cpu("avx", "portable", "qemu-x86_64", "SandyBridge"),
    Cpu("sse4", "portable", "qemu-x86_64", "Nehalem"),
]


@dataclass(frozen=True)
class Run:
    cpu: Cpu
    native: bool
    pattern: str | None  # The user's choice of tests.

    @property
    def seven_bit(self) -> bool:
        """Bochs's AMX takes every byte as unsigned, so there int8 operands must stay in 0..127."""
        return self.cpu.isa == "amx" and not self.native

    def gtest_filter(self) -> str:
        """A test that runs once for each ISA or kernel family has a name that ends in the ISA's."""
        default = ":".join(BOCHS_AMX_TESTS) if self.seven_bit else "*"
        wanted, _, unwanted = (self.pattern or default).partition("-")
        others = {cpu.isa for cpu in CPUS} - {self.cpu.isa, *self.cpu.also}
        left_out = [f"*{separator}{isa}" for isa in sorted(others) for separator in "/_"]
        if "Native" not in wanted:
            left_out.append("*Native*")
        return f"{wanted}-{':'.join([*left_out, unwanted])}"

    def command(self, program: str) -> list[str]:
        folder = ARM_BUILD if self.cpu.emulator == "qemu-aarch64" else HOST_BUILD
        if program == CHECK:
            return [
                f"{folder}/kiln",
                "check",
                "--selected",
                *(["--seven-bit"] if self.seven_bit else []),
            ]
        flags = ["--gtest_color=no", f"--gtest_filter={self.gtest_filter()}"]
        return [f"{folder}/tests/{program}", *flags]


def run_process(command: Sequence[str], isa_cap: str | None = None) -> Result:
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("KILN_", "GTEST_"))
    }
    if isa_cap:
        environment["KILN_ISA"] = isa_cap
    return subprocess.run(
        ["timeout", "--verbose", "--foreground", "--signal=KILL", str(TIMEOUT_SECONDS), *command],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )


def field(name: str, output: str) -> str | None:
    match = re.search(rf"^{name}: (\w+)", output, re.MULTILINE)
    return match[1] if match else None


def host_has(isa: str) -> bool:
    """Whether to run natively. Never for portable: the point there is that AVX2 really faults."""
    return (
        isa != "portable"
        and field("isa", run_process([f"{HOST_BUILD}/kiln", "info"], isa).stdout) == isa
    )


def host_digest(seven_bit: bool) -> str:
    options = ["--seven-bit", "--isa=avx2"] if seven_bit else []
    check = run_process([f"{HOST_BUILD}/kiln", "check", *options])
    digest = field("digest", check.stdout)
    if check.returncode != 0 or digest is None:
        raise SystemExit(f"kiln check fails on the host:\n{check.stdout}")
    name = "seven-bit digest" if seven_bit else "digest"
    print(f"The host ({field('isa', check.stdout)}) has the {name} {digest}", flush=True)
    return digest


def build(folder: Path, programs: Iterable[str]) -> None:
    if targets := sorted({"kiln_cli" if program == CHECK else program for program in programs}):
        subprocess.check_call(["cmake", "--build", folder, "--target", *targets])


def configure_arm() -> None:
    def unpack(scratch: Path) -> None:
        debian_archive.Archive("bookworm", "arm64", scratch).unpack(ARM_PACKAGES, ARM_SYSROOT)

    debian_archive.provide(ARM_SYSROOT, ARM_PACKAGES, unpack)
    toolchain = Path(__file__).resolve().with_name("aarch64.cmake")
    options = [f"--toolchain={toolchain}", f"-DKILN_WERROR={os.environ.get('KILN_WERROR', 'OFF')}"]
    subprocess.check_call(
        ["cmake", "--log-level=WARNING", "-GNinja", "-S", ROOT, "-B", ARM_BUILD, *options]
    )


def run_programs(run: Run) -> list[Result]:
    cpu = run.cpu
    commands = [run.command(program) for program in cpu.programs]
    if run.native:
        return [run_process(command, cpu.isa) for command in commands]
    if cpu.emulator == "bochs":
        return bochs.run(commands, cpu.model, amx=cpu.isa == "amx", timeout=TIMEOUT_SECONDS)
    qemu = [cpu.emulator, "-cpu", cpu.model]
    if cpu.emulator == "qemu-aarch64":
        libraries = ARM_SYSROOT / "usr/lib/aarch64-linux-gnu"
        qemu += ["-L", "/usr/aarch64-linux-gnu", "-E", f"LD_LIBRARY_PATH={libraries}"]
    return [run_process([*qemu, *command]) for command in commands]


def count_tests(outcome: str, results: Sequence[Result]) -> int:
    pattern = rf"^\[ +{outcome} +\] (\d+) test"
    return sum(
        int(n) for result in results for n in re.findall(pattern, result.stdout, re.MULTILINE)
    )


def find_faults(run: Run, program: str, result: Result, digests: Mapping[bool, str]) -> list[str]:
    if result.returncode != 0:
        # Of the tests that started, only the last, which may have crashed, needs its name.
        output = re.sub(r"\[ RUN +\].*\n\[ +OK \].*\n", "", result.stdout)
        return [f"{program} exited with status {result.returncode}:\n{output[-8000:]}"]
    if program != CHECK and count_tests("PASSED", [result]) == 0:
        return [f"{program} passed no test under the filter {run.gtest_filter()}"]
    faults = []
    if (isa := field("isa", result.stdout)) != run.cpu.isa:
        faults.append(f"{program} used the ISA {isa}, not {run.cpu.isa}")
    if program == CHECK:
        if (digest := field("digest", result.stdout)) != digests[run.seven_bit]:
            faults.append(f"the digest is {digest}, but the host's is {digests[run.seven_bit]}")
        # AMX is the ISA until the first integer product finds that Linux refuses it.
        if run.cpu.isa == "amx" and "-amx: ok" not in result.stdout:
            faults.append("kiln check ran no AMX kernel")
    return faults


def test_cpu(run: Run, digests: Mapping[bool, str], verbose: bool) -> bool:
    start = time.monotonic()
    results = run_programs(run)
    seconds = time.monotonic() - start
    cpu = run.cpu
    faults = [
        fault
        for program, result in zip(cpu.programs, results, strict=True)
        for fault in find_faults(run, program, result, digests)
    ]
    where = "this CPU" if run.native else f"{cpu.emulator} {cpu.model}"
    lines = [result.stdout for result in results if verbose]
    lines.append(
        f"{'FAILED' if faults else 'ok':6} {cpu.name:10} on {where:24} {seconds:4.0f} s, "
        f"{count_tests('PASSED', results)} tests passed, {count_tests('SKIPPED', results)} skipped"
    )
    if run.seven_bit:
        lines.append(
            "       SKIPPED on amx: full-range operands of int8 products, which Bochs multiplies "
            "wrongly. Those ran only in 0..127."
        )
    print("\n".join([*lines, *faults, ""]), end="", flush=True)
    return not faults


def parse_arguments() -> argparse.Namespace:
    names = [cpu.name for cpu in CPUS]
    parser = argparse.ArgumentParser(prog="./dev test-emulated", description=__doc__)
    parser.add_argument("cpus", nargs="*", metavar="CPU", help=f"default: {' '.join(names)}")
    parser.add_argument(
        "--run", action="append", choices=PROGRAMS, help="build and run only this; may be repeated"
    )
    parser.add_argument(
        "--filter",
        metavar="PATTERN",
        help="a GoogleTest filter, for jit_test unless --run names another program; "
        "it takes in the slow Native tests only if it has that word",
    )
    parser.add_argument(
        "--force-emulation", action="store_true", help="emulate even an ISA that the host has"
    )
    parser.add_argument("--verbose", action="store_true", help="print what the programs print")
    parser.add_argument(
        "--jobs",
        type=int,
        default=os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", "2"),
        help="CPUs to run at a time (default: %(default)s)",
    )
    args = parser.parse_args()
    if unknown := set(args.cpus) - set(names):
        parser.error(f"unknown CPU {min(unknown)}; use any of {' '.join(names)}")
    if args.jobs < 1:
        parser.error(f"--jobs is {args.jobs}; it must be at least 1")
    if platform.machine() != "x86_64":
        parser.error(f"the emulators are set up for an x86-64 host, not {platform.machine()}")
    return args


def main() -> int:
    args = parse_arguments()
    programs = args.run or (["jit_test"] if args.filter else None)
    cpus = [
        replace(cpu, programs=programs or cpu.programs)
        for cpu in CPUS
        if not args.cpus or cpu.name in args.cpus
    ]
    arm_cpus = [cpu for cpu in cpus if cpu.emulator == "qemu-aarch64"]
    x86_cpus = [cpu for cpu in cpus if cpu not in arm_cpus]

    # The host's kiln program tells which x86 ISAs run natively, and gives the digests.
    if x86_cpus or any(CHECK in cpu.programs for cpu in cpus):
        build(HOST_BUILD, [CHECK, *(program for cpu in x86_cpus for program in cpu.programs)])
    if arm_cpus:
        configure_arm()
        build(ARM_BUILD, (program for cpu in arm_cpus for program in cpu.programs))
    runs = [
        Run(cpu, cpu in x86_cpus and not args.force_emulation and host_has(cpu.isa), args.filter)
        for cpu in cpus
    ]
    if any(run.cpu.emulator == "bochs" and not run.native for run in runs):
        bochs.install()

    lists = {run.seven_bit for run in runs if CHECK in run.cpu.programs}
    digests = {seven_bit: host_digest(seven_bit) for seven_bit in sorted(lists)}
    with ThreadPoolExecutor(args.jobs) as pool:
        passed = list(pool.map(lambda run: test_cpu(run, digests, args.verbose), runs))
    print(f"{sum(passed)} of {len(runs)} CPUs passed")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except subprocess.CalledProcessError as error:
        sys.exit(f"{error.cmd[0]} failed with status {error.returncode}")
