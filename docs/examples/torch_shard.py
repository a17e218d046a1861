"""Shards a layer's columns over two processes, each of which maps only its share of the file."""

import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

import kiln

PROCESSES = 2


def mapped_bytes(path: Path) -> int:
    lines = [
        line
        for line in Path("/proc/self/maps").read_text().splitlines()
        if line.endswith(str(path))
    ]
    ranges = (line.split()[0].split("-") for line in lines)
    return sum(int(end, 16) - int(start, 16) for start, end in ranges)


def serve(rank: int, path: Path, x: torch.Tensor, expected: torch.Tensor) -> None:
    # Across machines, each has a copy of the file and init_method names one of them.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{path}.group", rank=rank, world_size=PROCESSES)
    mine = kiln.load(path, share=rank, shares=PROCESSES)["up"]

    # all_gather wants parts of one size, which N = 4096 gives.
    parts = [torch.empty(len(x), mine.shape[1]) for _ in range(PROCESSES)]
    dist.all_gather(parts, kiln.matmul(x, mine, out=torch.empty_like(parts[0]), threads=1))
    dist.destroy_process_group()

    share = mapped_bytes(path) / path.stat().st_size
    print(f"process {rank} has {mine}, and maps {share:.1%} of the file")
    assert abs(share - 1 / PROCESSES) < 0.01
    assert torch.equal(torch.cat(parts, dim=1), expected), "the bits differ from one process's"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder).resolve() / "layer.kiln"
        weights = kiln.pack(torch.randn(1024, 4096), "q4_0")
        kiln.save(path, {"up": weights})
        x = torch.randn(5, 1024)
        expected = torch.from_numpy(kiln.matmul(x, weights))
        torch.multiprocessing.spawn(serve, (path, x, expected), PROCESSES)
