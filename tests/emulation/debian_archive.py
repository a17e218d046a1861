"""Unpacks packages of another Debian release or architecture, leaving the system's apt alone."""

import os
import pwd
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

DEPS = Path(__file__).resolve().parents[2] / ".deps"


def _mirror() -> str:
    if mirror := os.environ.get("DEBIAN_MIRROR"):
        return mirror
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "--no-release-info"]
    mirrors = [
        uri for uri in subprocess.check_output(query, text=True).split() if uri.endswith("/debian/")
    ]
    if not mirrors:
        raise SystemExit("apt names no Debian mirror; set DEBIAN_MIRROR to the address of one")
    return mirrors[0]


class Archive:
    """One suite for one architecture, with package lists of its own under `scratch`."""

    def __init__(self, suite: str, architecture: str, scratch: Path, sources: bool = False) -> None:
        self._state = scratch / f"{suite}-{architecture}"
        for folder in ("lists/partial", "cache/archives/partial", "empty"):
            (self._state / folder).mkdir(parents=True)
        (self._state / "status").touch()
        keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
        kinds = ("deb", "deb-src") if sources else ("deb",)
        (self._state / "sources.list").write_text(
            "".join(f"{kind} [signed-by={keyring}] {_mirror()} {suite} main\n" for kind in kinds)
        )
        settings = {
            "Dir::State::lists": self._state / "lists",
            "Dir::State::status": self._state / "status",
            "Dir::Cache": self._state / "cache",
            "Dir::Etc::sourcelist": self._state / "sources.list",
            "Dir::Etc::sourceparts": self._state / "empty",
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "APT::Sandbox::User": pwd.getpwuid(os.getuid()).pw_name,  # Who can write to scratch.
            "Acquire::Languages": "none",
            "Acquire::Retries": 3,
        }
        self._options = [f"--option={name}={value}" for name, value in settings.items()]
        self._apt("apt-get", "-qq", "--error-on=any", "update")

    def _apt(self, tool: str, *arguments: str) -> str:
        return subprocess.check_output(
            [tool, *self._options, *arguments], cwd=self._state, text=True
        )

    def dependencies(self, package: str) -> list[str]:
        lines = self._apt("apt-cache", "depends", package).splitlines()
        return [line.split()[-1] for line in lines if "Depends:" in line]

    def unpack(self, packages: Sequence[str], destination: Path) -> None:
        self._apt("apt-get", "-qq", "download", *packages)
        for package in self._state.glob("*.deb"):
            subprocess.check_call(["dpkg", "--extract", package, destination])
            package.unlink()

    def source(self, package: str) -> Path:
        """The folder of a source package, with Debian's patches applied."""
        self._apt("apt-get", "-qq", "source", package)
        (folder,) = (path for path in self._state.glob(f"{package}-*") if path.is_dir())
        return folder


def provide(folder: Path, packages: Sequence[str], fill: Callable[[Path], None]) -> None:
    """Has `fill(scratch)` make `folder` anew, unless it was completed for the same packages."""
    stamp = folder / "kiln-packages"
    wanted = " ".join(packages)
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Unpacking into {folder}: {wanted}", flush=True)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        fill(Path(scratch))
    stamp.write_text(wanted)
