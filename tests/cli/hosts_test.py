"""The program on hosts that forbid code, hide the system, fill the disk or kill it."""

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from program import PROGRAM, ProgramTest, checkpoint

RESTRICTED = str(PROGRAM.parent / "tests/cli/restricted")

RELEASE_FILES = Path(__file__).parents[1] / "release" / "files"


class HostTest(ProgramTest):
    def available(self, *wrapper: str) -> Sequence[str]:
        trial = subprocess.run([*wrapper, "true"], capture_output=True, text=True, check=False)
        if trial.returncode != 0:
            self.skipTest(f"THIS HOST CANNOT SET UP THE CONDITION: {trial.stderr}")
        return wrapper

    def restricted(self, restriction: str) -> Sequence[str]:
        return self.available(RESTRICTED, restriction)

    def with_own_mounts(self, script: str) -> Sequence[str]:
        """Runs a script, whose arguments are the command. No other process sees its mounts."""
        return (*self.available("unshare", "--map-root-user", "--mount"), "sh", "-ec", script, "-")


class RestrictedHostTest(HostTest):
    def expect_the_same_bits(self, wrapper: Sequence[str]) -> None:
        usual, here = (self.succeed("check", "--selected", wrapper=w) for w in ((), wrapper))
        self.assertRegex(here.stdout.splitlines()[-1], "^digest: ")
        self.assertEqual(here.stdout.splitlines()[-1], usual.stdout.splitlines()[-1])
        self.assertEqual(here.stderr, "")

    def test_where_code_is_restricted_info_says_what_happened(self) -> None:
        usual = self.info()["isa"]
        if usual == "portable":
            self.skipTest("NO JIT ON THIS CPU")
        for restriction, isa, why in [
            ("mdwe", usual, "code runs from memory files"),
            ("no-code", "portable", "cannot make generated code executable: mmap: Permission"),
        ]:
            with self.subTest(restriction=restriction):
                info = self.info(wrapper=self.restricted(restriction))
                self.assertEqual(info["isa"], isa)
                self.assertIn(why, info["isa_reason"])
                self.expect_the_same_bits(self.restricted(restriction))

    def test_a_privileged_program_ignores_the_environment(self) -> None:
        # The kernel treats it as it does a set-user-ID one: its real and effective IDs differ.
        wrapper = self.available("setpriv", "--rgid=65534", "--keep-groups")
        variables = {"KILN_ISA": "portable", "KILN_THREADS": "1"}
        self.assertEqual(self.info(wrapper=(), **variables)["threads"], "1")
        self.assertEqual(self.info(wrapper=wrapper, **variables), self.info(wrapper=wrapper))

    def test_without_sys_or_proc_it_keeps_its_isa_and_threads(self) -> None:
        usual = self.info()
        for folders in ("/sys", "/proc", "/sys /proc"):
            with self.subTest(folders=folders):
                script = f'for f in {folders}; do mount -t tmpfs none $f; done; exec "$@"'
                info = self.info(wrapper=self.with_own_mounts(script))
                self.assertEqual(info["isa"], usual["isa"])
                self.assertGreaterEqual(int(info["threads"]), int(usual["threads"]))
                self.expect_the_same_bits(self.with_own_mounts(script))

    def test_a_cgroups_quota_limits_the_threads(self) -> None:
        if self.info()["threads"] == "1":
            self.skipTest("THIS HOST HAS ONE CPU ANYWAY")
        # A real quota takes privileges, so the files that would show one are covered instead.
        script = """
            for folder in $(findmnt -nlo TARGET -t cgroup,cgroup2); do
              mount -t tmpfs none $folder
              echo 50000 100000 >$folder/cpu.max
              echo 50000 >$folder/cpu.cfs_quota_us
              echo 100000 >$folder/cpu.cfs_period_us
            done
            exec "$@"
        """
        self.assertEqual(self.info(wrapper=self.with_own_mounts(script))["threads"], "1")


class InterruptedWriteTest(HostTest):
    old: bytes
    OLD_TUNINGS = b"kiln-tuning 1\ncpu Another\n" + b"".join(
        b"f32 %dx1x1 a= w= c= threads=1 -> default\n" % m for m in range(300)
    )

    def writers(self) -> Iterator[list[str]]:
        """Commands that replace out/file with more than two pages."""
        w = self.integers(64, 64)
        self.save("w.npy", w)
        self.write("m.safetensors", checkpoint({"w": w}))
        (self.dir / "out").mkdir(exist_ok=True)
        # An output replaces only a file of its own kind.
        old_files = {
            "matmul w.npy w.npy": b"\x93NUMPY",
            "pack m.safetensors": (RELEASE_FILES / "weights-1.kiln").read_bytes()[:64],
            "tune 4x16x16 --seconds=0.1": self.OLD_TUNINGS,
        }
        for command, old in old_files.items():
            self.old = old
            self.write("out/file", self.old)
            yield [*command.split(), "-o", "out/file"]

    def expect_only_the_old_file(self, folder: str) -> None:
        files = {path.name: path.read_bytes() for path in (self.dir / folder).iterdir()}
        self.assertEqual(files, {"file": self.old})

    def test_a_disk_that_fills_leaves_the_old_file(self) -> None:
        # There is room for the old file and the start of the new one.
        full_disk = self.with_own_mounts(f"""
            exec 3<out/file
            mount -t tmpfs -o size=$(($(wc -c <out/file) + {os.sysconf("SC_PAGESIZE")})) none out
            cat <&3 >out/file
            trap 'rm -rf after; cp -r out after' EXIT
            "$@"
        """)
        for command in self.writers():
            with self.subTest(command=command):
                result = self.kiln(*command, wrapper=full_disk)
                self.assertEqual(result.returncode, 1)
                self.assertIn("out/file: No space left on device", result.stderr)
                self.expect_only_the_old_file("after")

    def test_a_kill_leaves_the_old_file(self) -> None:
        for moment in ("kill-at-write", "kill-at-fsync"):
            for command in self.writers():
                with self.subTest(moment=moment, command=command):
                    result = self.kiln(*command, wrapper=self.restricted(moment))
                    self.assertEqual(result.returncode, -signal.SIGSYS)
                    self.assertEqual((self.dir / "out/file").read_bytes(), self.old)
