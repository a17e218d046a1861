"""Runs the kernel tests and `kiln check` on each CPU, and compares every digest with the host's."""

import argparse
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Cpu:
    name: str
    isa: str  # What Kiln must choose there, unprompted.
    emulator: Literal["qemu-aarch64", "qemu-x86_64", "bochs"]
    model: str
    tests: Sequence[str] = ("jit_test",)


# The slowest come first, so that the last to finish is a quick one.
CPUS = [
    Cpu("amx", "amx", "bochs", "sapphire_rapids"),
    Cpu("avx512bf16", "avx512bf16", "bochs", "sapphire_rapids"),
    Cpu("avx512vnni", "avx512vnni", "bochs", "tigerlake"),
    Cpu("avx512", "avx512", "bochs", "corei7_skylake_x"),
    Cpu("avxvnni", "avxvnni", "bochs", "arrow_lake"),
    Cpu(
        "i8mm", "i8mm", "qemu-aarch64", "max", ("core_test", "jit_test", "storage_test", "ops_test")
    ),
    Cpu("dotprod", "dotprod", "qemu-aarch64", "neoverse-n1"),
    Cpu("neon", "neon", "qemu-aarch64", "cortex-a53"),
    Cpu("avx2", "avx2", "qemu-x86_64", "Haswell"),
    Cpu("avx", "portable", "qemu-x86_64", "SandyBridge"),
    Cpu("sse4", "portable", "qemu-x86_64", "Nehalem"),
]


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


def build(folder: Path, cpus: Sequence[Cpu]) -> None:
    targets = sorted({"kiln_cli", *(test for cpu in cpus for test in cpu.tests)})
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


def run_programs(cpu: Cpu, native: bool) -> list[Result]:
    """Returns the results of the CPU's tests, and last that of `kiln check`."""
    folder = ARM_BUILD if cpu.emulator == "qemu-aarch64" else HOST_BUILD
    flags = ["--gtest_brief=1", "--gtest_color=no", "--gtest_filter=-*Native*"]
    commands = [[f"{folder}/tests/{test}", *flags] for test in cpu.tests]
    commands.append([f"{folder}/kiln", "check"])
    if native:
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


def find_faults(cpu: Cpu, results: Sequence[Result], host_digest: str) -> list[str]:
    *tests, check = results
    faults = [
        f"{name} exited with status {result.returncode}:\n{result.stdout[-8000:]}"
        for name, result in zip([*cpu.tests, "kiln check"], results, strict=True)
        if result.returncode != 0
    ]
    for name, result in zip(cpu.tests, tests, strict=True):
        if result.returncode == 0 and count_tests("PASSED", [result]) == 0:
            faults.append(f"{name} ran no test")
    if (isa := field("isa", check.stdout)) != cpu.isa:
        faults.append(f"Kiln used the ISA {isa}, not {cpu.isa}")
    if (digest := field("digest", check.stdout)) != host_digest:
        faults.append(f"the digest is {digest}, but the host's is {host_digest}")
    return faults


def test_cpu(cpu: Cpu, native: bool, host_digest: str) -> bool:
    start = time.monotonic()
    results = run_programs(cpu, native)
    seconds = time.monotonic() - start
    faults = find_faults(cpu, results, host_digest)
    where = "this CPU" if native else f"{cpu.emulator} {cpu.model}"
    summary = (
        f"{'FAILED' if faults else 'ok':6} {cpu.name:10} on {where:24} {seconds:4.0f} s, "
        f"{count_tests('PASSED', results)} tests passed, {count_tests('SKIPPED', results)} skipped"
    )
    print("\n".join([summary, *faults, ""]), end="", flush=True)
    return not faults


def main() -> int:
    names = [cpu.name for cpu in CPUS]
    parser = argparse.ArgumentParser(prog="./dev test-emulated", description=__doc__)
    parser.add_argument("cpus", nargs="*", metavar="CPU", help=f"default: {' '.join(names)}")
    parser.add_argument(
        "--force-emulation", action="store_true", help="emulate even an ISA that the host has"
    )
    parser.add_argument("--jobs", type=int, default=2, help="CPUs to run at a time (default: 2)")
    args = parser.parse_args()
    if unknown := set(args.cpus) - set(names):
        parser.error(f"unknown CPU {min(unknown)}; use any of {' '.join(names)}")
    if args.jobs < 1:
        parser.error(f"--jobs is {args.jobs}; it must be at least 1")
    if platform.machine() != "x86_64":
        parser.error(f"the emulators are set up for an x86-64 host, not {platform.machine()}")
    cpus = [cpu for cpu in CPUS if not args.cpus or cpu.name in args.cpus]

    build(HOST_BUILD, [cpu for cpu in cpus if cpu.emulator != "qemu-aarch64"])
    if arm_cpus := [cpu for cpu in cpus if cpu.emulator == "qemu-aarch64"]:
        configure_arm()
        build(ARM_BUILD, arm_cpus)
    native = {cpu for cpu in cpus if not args.force_emulation and host_has(cpu.isa)}
    if any(cpu.emulator == "bochs" and cpu not in native for cpu in cpus):
        bochs.install()

    check = run_process([f"{HOST_BUILD}/kiln", "check"])
    digest = field("digest", check.stdout)
    if check.returncode != 0 or digest is None:
        raise SystemExit(f"kiln check fails on the host:\n{check.stdout}")
    print(f"The host ({field('isa', check.stdout)}) has the digest {digest}", flush=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        passed = list(pool.map(lambda cpu: test_cpu(cpu, cpu in native, digest), cpus))
    print(f"{sum(passed)} of {len(cpus)} CPUs passed")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except subprocess.CalledProcessError as error:
        sys.exit(f"{error.cmd[0]} failed with status {error.returncode}")
