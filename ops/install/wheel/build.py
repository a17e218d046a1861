"""Builds the portable wheel into dist/.

It is compiled with conda-forge's g++ against an old glibc, and all else is linked in statically:
conda-forge's Abseil and libstdc++, Debian's asmjit, and cpuinfo. Debian has that only as a shared
library that needs glibc 2.34, so Debian 13's source package is compiled instead.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import debian_archive

ROOT = Path(__file__).resolve().parents[3]
BUILD = ROOT / "build-wheel"
TOOLS = debian_archive.DEPS.resolve() / "wheel"
COMPILER = TOOLS / "compiler"
LIBRARIES = TOOLS / "libraries"
VENV = TOOLS / "venv"
ONNXRUNTIME = TOOLS.parent / "onnxruntime-cpp"  # ./dev fetches it.

MACHINE = platform.machine()
# What conda-forge and Debian call each.
ARCHITECTURES = {"x86_64": ("linux-64", "amd64"), "aarch64": ("linux-aarch64", "arm64")}
GLIBC = "2.17"  # The oldest that conda-forge's current compiler supports.
PYTHONS = ("3.11", "3.12")  # The oldest that Kiln supports, and the first with nanobind's abi3.
PYTHON_PACKAGES = (
    *("scikit-build-core==1.2.1", "nanobind==3.1.0"),
    *("auditwheel==6.8.2", "patchelf==0.19.3.0"),
)
# All but asmjit are only headers.
DEBIAN_PACKAGES = ("libasmjit-dev", "libcli11-dev", "nlohmann-json3-dev")


def run(*command: str | Path, **environment: str) -> None:
    subprocess.run(command, env=os.environ | environment, check=True)


def tool(name: str) -> str:
    return str(COMPILER / "bin" / f"{MACHINE}-conda-linux-gnu-{name}")


def install_from_conda(prefix: Path, packages: Sequence[str]) -> None:
    if shutil.which("micromamba") is None:
        sys.exit(
            "The portable wheel is built with conda-forge's compiler, and fetching that takes "
            "micromamba. Put it on the PATH (the Mamba project's manual tells how) and try again. "
            "`pip install .` builds Kiln for this system alone, and does not need it."
        )
    prefix.rmdir()  # micromamba makes it.
    channel = ("--override-channels", "--channel", "conda-forge")
    run("micromamba", "create", "--quiet", "--yes", *channel, "--prefix", prefix, *packages)


def provide_compiler() -> None:
    subdir = ARCHITECTURES[MACHINE][0]
    # Later releases of Abseil are packaged only as shared libraries.
    packages = (f"gxx_impl_{subdir}=16.2", f"sysroot_{subdir}={GLIBC}", "libabseil-static=20220623")

    def fill(_scratch: Path) -> None:
        install_from_conda(COMPILER, packages)
        # Otherwise whatever it links would look for libraries in this folder, on users' systems.
        (specs,) = COMPILER.glob("lib/gcc/*/*/specs")
        text = re.sub(r"%\{!static:-rpath [^}]*\}", "", specs.read_text())
        specs.unlink()  # It may be a hard link into micromamba's cache.
        specs.write_text(text)

    debian_archive.provide(COMPILER, packages, fill)


def provide_python(version: str) -> None:
    prefix, packages = TOOLS / f"python{version}", (f"python={version}",)
    debian_archive.provide(prefix, packages, lambda _: install_from_conda(prefix, packages))


def fill_venv(_scratch: Path) -> None:
    run(TOOLS / f"python{PYTHONS[0]}/bin/python", "-m", "venv", VENV)
    run(VENV / "bin/pip", "install", "--quiet", "--disable-pip-version-check", *PYTHON_PACKAGES)


def build_cpuinfo(source: Path, build: Path) -> None:
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_C_FLAGS": "-fPIC -fvisibility=hidden -w",
        "CMAKE_INSTALL_PREFIX": LIBRARIES / "usr",
        "CMAKE_INSTALL_LIBDIR": "lib",
        "CMAKE_INSTALL_MESSAGE": "NEVER",
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
        "CPUINFO_LIBRARY_TYPE": "static",
        "CPUINFO_LOG_LEVEL": "none",
        **{
            f"CPUINFO_BUILD_{part}": "OFF"
            for part in ("TOOLS", "UNIT_TESTS", "MOCK_TESTS", "BENCHMARKS")
        },
    }
    run(
        *("cmake", "-GNinja", "--log-level=ERROR", "--no-warn-unused-cli", "-Wno-deprecated"),
        *(f"-S{source}", f"-B{build}", *(f"-D{name}={value}" for name, value in settings.items())),
        CC=tool("gcc"),
        CXX=tool("g++"),
    )
    run("cmake", "--build", build, "--target", "install", "--", "--quiet")


def fill_libraries(scratch: Path) -> None:
    # Always Debian 12's, since a later asmjit may have been compiled to need a later glibc.
    architecture = ARCHITECTURES[MACHINE][1]
    archive = debian_archive.Archive("bookworm", architecture, scratch)
    archive.unpack(DEBIAN_PACKAGES, LIBRARIES)
    cpuinfo = debian_archive.Archive("trixie", architecture, scratch, sources=True).source(
        "cpuinfo"
    )
    build_cpuinfo(cpuinfo, scratch / "build")

    archive.unpack(["libabsl-dev"], scratch)  # conda-forge's installs no licence.
    notices = {
        "abseil": scratch / "usr/share/doc/libabsl-dev/copyright",
        "Apache-2.0": Path("/usr/share/common-licenses/Apache-2.0"),
        "asmjit": LIBRARIES / "usr/share/doc/libasmjit-dev/copyright",
        "cli11": LIBRARIES / "usr/share/doc/libcli11-dev/copyright",
        "cpuinfo": cpuinfo / "LICENSE",
        "nlohmann-json": LIBRARIES / "usr/share/doc/nlohmann-json3-dev/copyright",
    }
    (LIBRARIES / "licenses").mkdir()
    for name, notice in notices.items():
        shutil.copy(notice, LIBRARIES / "licenses" / name)


def build_wheel(folder: Path) -> Path:
    usr = LIBRARIES / "usr"
    definitions = {
        "CMAKE_PREFIX_PATH": f"{COMPILER};{usr}",
        "asmjit_DIR": usr / f"lib/{MACHINE}-linux-gnu/cmake/asmjit",
        "KILN_CPUINFO_LIBRARY": usr / "lib/libcpuinfo.a",
        "KILN_BUILD_CLI": "ON",
        "KILN_ONNXRUNTIME_INCLUDE_DIR": ONNXRUNTIME / "include/onnxruntime/core/session",
        "KILN_WERROR": os.environ.get("KILN_WERROR", "OFF"),
        "KILN_WHEEL_TOOLS": TOOLS,
        # The tag is abi3 from 3.11 on, but the module for 3.11 is not. See manylinux.cmake.
        "SKBUILD_SABI_VERSION": "",
    }
    settings = {
        "build-dir": BUILD,
        "wheel.py-api": "cp" + PYTHONS[0].replace(".", ""),
        **{f"cmake.define.{name}": value for name, value in definitions.items()},
    }
    run(
        *(VENV / "bin/pip", "wheel", "--verbose", "--disable-pip-version-check", "--no-deps"),
        *("--no-build-isolation", "--wheel-dir", folder, ROOT),
        *(f"--config-settings={name}={value}" for name, value in settings.items()),
        CXX=tool("g++"),
        CXXFLAGS="",  # The builder's own might name a CPU.
        # libgcc_s stays shared, since glibc ends a thread by unwinding it with that one.
        LDFLAGS="-static-libstdc++ -Wl,--exclude-libs,ALL -Wl,--gc-sections -Wl,--as-needed",
    )
    (wheel,) = folder.glob("*.whl")
    return wheel


def main() -> None:
    if MACHINE not in ARCHITECTURES:
        sys.exit(f"The wheel can be built on {' or '.join(ARCHITECTURES)}, but this is {MACHINE}.")
    if shutil.which("apt-get") is None:
        sys.exit("The wheel takes asmjit and cpuinfo from Debian, and needs apt-get to fetch them.")
    provide_compiler()
    for version in PYTHONS:
        provide_python(version)
    debian_archive.provide(VENV, PYTHON_PACKAGES, fill_venv)
    debian_archive.provide(LIBRARIES, (*DEBIAN_PACKAGES, "cpuinfo", GLIBC), fill_libraries)

    dist = ROOT / "dist"
    with tempfile.TemporaryDirectory() as scratch:
        # It refuses a wheel that needs more of the system than the tag promises.
        tag = f"manylinux_{GLIBC.replace('.', '_')}_{MACHINE}"
        run(
            *(VENV / "bin/auditwheel", "repair", "--plat", tag, "--only-plat"),
            *("--wheel-dir", f"{scratch}/audited", build_wheel(Path(scratch))),
            PATH=f"{VENV}/bin:{os.environ['PATH']}",
        )
        (wheel,) = Path(scratch).glob("audited/*.whl")
        dist.mkdir(exist_ok=True)
        for earlier in dist.glob(f"kiln_gemm-*-manylinux*_{MACHINE}.whl"):
            earlier.unlink()
        shutil.move(wheel, dist)
    print(f"The wheel is dist/{wheel.name}")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"The wheel was not built, because {Path(error.cmd[0]).name} failed.")
