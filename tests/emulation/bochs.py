"""Runs x86-64 Linux programs on a CPU that Bochs emulates. README.md lists its faults."""

import argparse
import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import debian_archive
import guest_disk

Result = subprocess.CompletedProcess[str]

_HOME = debian_archive.DEPS / "bochs"
# Debian 12's Bochs lacks AVX-VNNI and AMX. Debian 13's needs its own C library.
_PACKAGES = [
    *("bochs", "bochs-term", "bochsbios", "vgabios", "busybox-static", "libc6", "libstdc++6"),
    *("libgcc-s1", "libltdl7", "libncurses6", "libncursesw6", "libtinfo6", "libreadline8t64"),
]
_KERNEL_PACKAGE = "linux-image-cloud-amd64"  # From backports, for its setcpuid= option.
_KERNEL_OPTIONS = (
    "console=ttyS0,115200 quiet panic=-1 reboot=t "
    # These only save time.
    "cryptomgr.notests init_on_alloc=0 "
    # These avoid what Bochs emulates badly.
    "no_timer_check ibt=off tsc=unstable"
)
# Bochs can run stale code after the booting kernel patches itself, which depends on the timing and
# on what is patched. Retpolines leave the thunks, the usual culprit, as they are.
_BOOT_ATTEMPTS = [
    (instructions_per_second, patches)
    for instructions_per_second in (20_000_000, 21_300_000, 22_600_000)
    for patches in ("spectre_v2=retpoline", "mitigations=off")
]
_HOST_BUILD = Path(__file__).resolve().parents[2] / "build"
_KEEP_CODE = _HOST_BUILD / "tests/emulation/libkeep_code.so"
_STARTED = "@@ guest started\n"
_EXIT = "@@ exit status "


def _unpack(scratch: Path) -> None:
    debian_archive.Archive("trixie", "amd64", scratch).unpack(_PACKAGES, _HOME)
    backports = debian_archive.Archive("trixie-backports", "amd64", scratch)
    image = next(p for p in backports.dependencies(_KERNEL_PACKAGE) if p.startswith("linux-image-"))
    backports.unpack([image.replace("linux-image-", "linux-binary-")], scratch / "kernel")
    compressed = next(scratch.glob("kernel/usr/lib/modules/*/vmlinuz")).read_bytes()
    (_HOME / "vmlinux").write_bytes(guest_disk.decompress_kernel(compressed))


def install() -> None:
    debian_archive.provide(_HOME, [*_PACKAGES, _KERNEL_PACKAGE], _unpack)
    subprocess.check_call(["cmake", "--build", _HOST_BUILD, "--target", "keep_code"])


def _boot_sector(scratch: Path) -> bytes:
    source, code, sector = Path(__file__).with_name("boot.S"), scratch / "boot.o", scratch / "boot"
    subprocess.check_call(["as", "--32", source, "-o", code])
    subprocess.check_call(
        ["ld", "-melf_i386", "-Ttext=0x7c00", "--oformat=binary", code, "-o", sector]
    )
    return sector.read_bytes()


def _initrd(commands: Sequence[Sequence[str]], preload: Path | None, root: Path) -> bytes:
    """Returns a file system with the programs, their libraries and an init that runs them."""
    for folder in ("bin", "dev", "proc", "sys", "tmp"):
        (root / folder).mkdir(parents=True)
    shutil.copy(_HOME / "usr/bin/busybox", root / "bin")
    programs = {"/usr/bin/chrt", *(command[0] for command in commands)}
    for program in programs | ({str(preload)} if preload else set()):
        shutil.copy(program, root / "bin")
        needed = subprocess.run(["ldd", program], capture_output=True, text=True, check=False)
        for library in re.findall(r"\s/(\S+) \(", needed.stdout):
            (root / library).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(f"/{library}", root / library)
    script = [
        "#!/bin/busybox sh",
        "/bin/busybox --install -s /bin",
        "mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev",
        "exec </dev/null >/dev/ttyS1 2>&1; stty raw 115200 <&1; cd /tmp",
        # Real-time priority without throttling, because preemption loses the AMX tiles.
        "echo -1 >/proc/sys/kernel/sched_rt_runtime_us",
        f"echo {_STARTED}",
    ]
    for program, *arguments in commands:
        environment = [f"LD_PRELOAD=/bin/{preload.name}"] if preload else []
        line = shlex.join(["/bin/env", *environment, f"/bin/{Path(program).name}", *arguments])
        script.append(f"/bin/chrt --fifo 1 {line}; echo {_EXIT}$?")
    script.append("exec >/dev/null 2>&1; poweroff -f")  # Closing the port drains it.
    (root / "init").write_text("\n".join(script) + "\n")
    (root / "init").chmod(0o755)
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    return subprocess.check_output(
        ["cpio", "-o", "-Hnewc", "--quiet"], input=names.encode(), cwd=root
    )


def _boot(model: str, instructions_per_second: int, scratch: Path, timeout: float) -> None:
    (scratch / "bochsrc").write_text(f"""\
megs: {guest_disk.MEMORY_MIB}
cpu: model={model}, ips={instructions_per_second}, reset_on_triple_fault=0
romimage: file="{_HOME}/usr/share/bochs/BIOS-bochs-latest", options=fastboot
vgaromimage: file="{_HOME}/usr/share/vgabios/vgabios.bin"
display_library: term
plugin_ctrl: speaker=0, parallel=0
sound: driver=dummy
clock: sync=none
ata0-master: type=disk, path=disk, mode=flat
boot: disk
com1: enabled=1, mode=file, dev=console
com2: enabled=1, mode=file, dev=output
log: log
panic: action=fatal
""")
    (scratch / "disk.lock").unlink(missing_ok=True)
    for name in ("console", "output", "log"):
        (scratch / name).write_text("")
    libraries = _HOME / "usr/lib/x86_64-linux-gnu"
    loader = [f"{libraries}/ld-linux-x86-64.so.2", "--library-path", str(libraries)]
    # Bochs's own exit status says nothing: a guest that powers off is a "panic" to it.
    with (scratch / "screen").open("w") as screen, contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(
            [*loader, f"{_HOME}/usr/bin/bochs-bin", "-q", "-f", "bochsrc"],
            cwd=scratch,
            env={**os.environ, "TERM": "vt100", "LTDL_LIBRARY_PATH": f"{libraries}/bochs/plugins"},
            stdin=subprocess.DEVNULL,
            stdout=screen,
            stderr=screen,
            timeout=timeout,
            check=False,
        )


def run(
    commands: Sequence[Sequence[str]], model: str, *, amx: bool, timeout: float
) -> list[Result]:
    """Runs the commands in turn. Each result's stdout holds the standard error too."""
    if amx and len(commands) > 1:  # A program must not inherit the pages of another's code.
        return [run([command], model, amx=amx, timeout=timeout)[0] for command in commands]
    # Bochs offers AMX without XFD, on which Linux panics: hide the one or claim the other.
    options = f"{_KERNEL_OPTIONS} {'setcpuid=324' if amx else 'clearcpuid=amx_tile'}"
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)

        def read(name: str) -> str:
            return (scratch / name).read_text(errors="replace")

        kernel = (_HOME / "vmlinux").read_bytes()
        initrd = _initrd(commands, _KEEP_CODE if amx else None, scratch / "root")
        # Only a panic of the booting kernel is retried, never a program.
        for instructions_per_second, patches in _BOOT_ATTEMPTS:
            (scratch / "disk").write_bytes(
                guest_disk.disk_image(_boot_sector(scratch), kernel, initrd, f"{options} {patches}")
            )
            _boot(model, instructions_per_second, scratch, timeout)
            if _STARTED in read("output") or "Kernel panic" not in read("console"):
                break
        output = read("output").replace(_STARTED, "")
        logs = [
            line for name in ("screen", "log", "console") for line in read(name).splitlines()[-10:]
        ]

    results = []
    for command in commands:
        text, finished, output = output.partition(_EXIT)
        status, _, output = output.partition("\n")
        if finished and status.isdigit():
            results.append(Result(command, int(status), text))
        else:
            notice = f"The guest died or took over {timeout} s. Its logs end:"
            results.append(Result(command, 125, "\n".join([text, notice, *logs, ""])))
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sapphire_rapids", help="a Bochs CPU model")
    parser.add_argument("--amx", action="store_true", help="let the guest use AMX")
    parser.add_argument("--timeout", type=float, default=600, help="in seconds")
    parser.add_argument("program", help="the path of the program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    install()
    (result,) = run(
        [[args.program, *args.arguments]], args.model, amx=args.amx, timeout=args.timeout
    )
    print(result.stdout, end="")
    return result.returncode


if __name__ == "__main__":
    sys.exit(main())
