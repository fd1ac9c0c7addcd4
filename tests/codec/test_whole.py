"""A collective's result is waited for, and a shard is not taken for the whole."""

import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from aiotensor import CodecError
from aiotensor._codec import Codec

from .support import carry, land


def pending_results_are_waited_for(rank, mesh, store):
    import torch.distributed._functional_collectives as collectives
    from torch.distributed.tensor import DTensor, Replicate

    ways = [
        (False, lambda x: x, lambda x: x),
        (False, lambda x: {"a": [x[:]]}, lambda x: x["a"][0]),
        (True, lambda x: SimpleNamespace(f=len, x=x), lambda x: x.x),
        (True, lambda x: DTensor.from_local(x, mesh, [Replicate()]), lambda x: x.to_local()),
    ]
    for turn, (trusted, wrap, unwrap) in enumerate(ways):
        if rank:  # It joins only once the other is about to encode.
            store.wait([str(turn)])
            time.sleep(0.05)
        result = collectives.all_reduce(torch.ones(2), "sum", mesh)
        value = wrap(result)
        store.set(str(turn), "")
        arrived = unwrap(carry(value, trusted=trusted))
        assert type(arrived) is torch.Tensor and arrived.tolist() == [2, 2]


def pieces_are_refused(mesh):
    from torch.distributed.tensor import DTensor, Partial, Shard

    for placement in (Shard(0), Partial()):
        piece = DTensor.from_local(torch.ones(2), mesh, [placement])
        for value in (piece, {"w": torch.nn.Parameter(piece)}, [len, piece]):
            for codec in (Codec([DTensor], trusted=True), Codec(trusted=type(value) is list)):
                with pytest.raises(CodecError, match=r"DTensor.*full_tensor"):
                    codec.encode(value)
        body, parts = Codec().encode(whole := piece.full_tensor())
        assert Codec().decode(body, land(parts)).tolist() == whole.tolist()


def run(rank, path):
    from torch.distributed.device_mesh import init_device_mesh

    store = dist.FileStore(path, 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    pending_results_are_waited_for(rank, mesh, store)
    pieces_are_refused(mesh)
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks(tmp_path, request):
    script = f"import sys, {__name__} as test; test.run(int(sys.argv[1]), sys.argv[2])"
    command = [sys.executable, "-c", script]
    ranks = [
        subprocess.Popen([*command, rank, tmp_path / "store"], cwd=request.config.rootpath)
        for rank in "01"
    ]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
