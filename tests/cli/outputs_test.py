"""What every command does to whatever is at its output's path."""

import os
import shutil
import stat
import subprocess
import unittest

from program import PROGRAM, ProgramTest, checkpoint

NOBODY = 65534
BENCH = ("bench", "8x8x8", "--rounds=1", "--threads=1")
# The words before the output's path, and how the output starts.
COMMANDS = {
    "npy": (("matmul", "a.npy", "a.npy", "-o"), b"\x93NUMPY"),
    "kiln": (("pack", "model.safetensors", "-o"), b"\x89KILN"),
    "json": ((*BENCH, "--json"), b'{\n "cpu"'),
    "html": ((*BENCH, "--html"), b"<!DOCTYPE"),
    "tuning": (("tune", "4x16x32", "8x16x32", "--seconds=0.3", "-o"), b"kiln-tuning 1"),
}
# One mechanism serves all, so the slow commands are left out of some tests.
QUICK = [COMMANDS["npy"], COMMANDS["kiln"]]


class OutputsTest(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.save("a.npy", self.integers(4, 4))
        self.write("model.safetensors", checkpoint({"w": self.integers(4, 4)}))
        self.out = self.dir / "out"

    def test_an_output_replaces_only_an_empty_file_or_its_own_kind(self) -> None:
        for kind, (words, start) in COMMANDS.items():
            self.succeed(*words, self.write(kind, b""))
            self.assertTrue((self.dir / kind).read_bytes().startswith(start), kind)
        self.write("config.json", b'{"model_type": "gpt2"}')
        self.write("index.html", b"<!DOCTYPE html><title>Mine</title>")
        self.write("notes.md", b"# To do\n")
        os.link(self.dir / "model.safetensors", self.dir / "hard")
        (self.dir / "soft").symlink_to("model.safetensors")
        names = sorted(path.name for path in self.dir.iterdir() if path.name != "a.npy")
        commands = [(kind, words) for kind, (words, _) in COMMANDS.items()]
        for kind, words in (*commands, ("html", ("report", "json", "--html"))):
            for name in names:
                if name != kind:
                    self.assertIn(name, self.refuse(*words, name))
            self.succeed(*words, kind)

    def test_a_forgotten_name_does_not_destroy_the_first_shard(self) -> None:
        shards = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
        for shard in shards:
            self.write(shard, checkpoint({shard: self.integers(1, 32)}))
        self.assertIn("would replace it", self.refuse("pack", "--type", "q4_0", "-o", *shards))

    def test_a_descriptor_is_appended_to(self) -> None:
        for words, start in COMMANDS.values():
            self.out.write_bytes(b"earlier\n")
            self.succeed(*words, "/dev/stdout", wrapper=("sh", "-c", '"$@" >>out', "-"))
            self.assertTrue(self.out.read_bytes().startswith(b"earlier\n"))
            self.assertIn(start, self.out.read_bytes())

    def test_a_stream_gets_the_files_bytes_and_nothing_else(self) -> None:
        (self.dir / "link").symlink_to("/dev/fd/3")
        for i, (words, _) in enumerate(QUICK):
            self.succeed(*words, f"file{i}")
            for path, shell in (
                ("/dev/stdout", '"$@" | cat'),
                ("/dev/stdout", '"$@"'),
                ("/proc/self/fd/3", '"$@" 3>&1 >/dev/null'),
                ("link", '"$@" 3>&1 >/dev/null'),
            ):
                script = f"{{ printf a; {shell}; printf z; }} >out"
                self.succeed(*words, path, wrapper=("sh", "-c", script, "-"))
                expected = b"a" + (self.dir / f"file{i}").read_bytes() + b"z"
                self.assertEqual(self.out.read_bytes(), expected, shell)
            self.succeed(*words, "/dev/null")
            self.assertIn("Bad file descriptor", self.refuse(*words, "/dev/fd/9"))
            with (self.dir / "a.npy").open() as file:
                self.assertIn("not open for writing", self.refuse(*words, "/dev/stdin", stdin=file))

    def test_tunings_from_a_named_pipe_can_be_loaded(self) -> None:
        os.mkfifo(self.dir / "pipe")
        script = 'timeout 60 cat pipe >out & "$@" && wait'
        self.succeed(*COMMANDS["tuning"][0], "pipe", wrapper=("sh", "-c", script, "-"))
        self.assertIn(b"kiln-tuning 1", self.out.read_bytes())
        self.info(KILN_TUNING="out")

    def test_a_read_only_file_is_refused(self) -> None:
        self.out.touch(0o444)
        for words, _ in COMMANDS.values():
            self.assertIn("read-only", self.refuse(*words, "out"))

    def test_a_link_has_its_target_written(self) -> None:
        (self.dir / "folder").mkdir()
        self.out.symlink_to("folder/link")
        (self.dir / "folder/link").symlink_to("target")
        for words, start in (*QUICK, COMMANDS["tuning"]):
            self.succeed(*words, "out")
            self.assertTrue((self.dir / "folder/target").read_bytes().startswith(start))
            (self.dir / "folder/target").unlink()

    def test_two_outputs_cannot_meet_through_a_dangling_link(self) -> None:
        self.out.symlink_to("run")
        result = self.kiln(*BENCH, "--json", "run", "--html", "out")
        self.assertIn("two purposes", result.stderr)

    def test_the_mode_stays_and_another_hard_link_keeps_the_old_bytes(self) -> None:
        self.out.touch()
        self.out.chmod(0o660)
        os.link(self.out, self.dir / "backup")
        self.succeed(*QUICK[0][0], "out")
        self.assertEqual(stat.S_IMODE(self.out.stat().st_mode), 0o660)
        self.assertEqual((self.dir / "backup").read_bytes(), b"")

    @unittest.skipUnless(os.geteuid() == 0, "only root can give a file away")
    def test_root_leaves_the_owner_and_the_group(self) -> None:
        for words, start in (*QUICK, COMMANDS["tuning"]):
            self.out.write_bytes(b"")
            os.chown(self.out, 1234, 5678)
            self.succeed(*words, "out")
            self.assertEqual((self.out.stat().st_uid, self.out.stat().st_gid), (1234, 5678))
            self.assertTrue(self.out.read_bytes().startswith(start))

    @unittest.skipUnless(os.geteuid() == 0, "only root can act as another user")
    def test_a_user_does_not_take_over_anothers_writable_file(self) -> None:
        program = shutil.copy(PROGRAM, self.dir)
        self.dir.chmod(0o777)
        for words, start in QUICK:
            self.out.write_bytes(b"")
            self.out.chmod(0o666)
            result = subprocess.run(
                [program, *words, "out"],
                cwd=self.dir,
                user=NOBODY,
                capture_output=True,
                check=False,
            )
            self.assertEqual(self.out.stat().st_uid, 0)
            if words[0] == "pack":
                self.assertIn(b"same owner", result.stderr)
                self.assertEqual(self.out.read_bytes(), b"")
            else:
                self.assertTrue(self.out.read_bytes().startswith(start), result.stderr)
