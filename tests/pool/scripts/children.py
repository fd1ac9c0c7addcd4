"""A script with no guard, whose code runs in the children of a worker."""

import dataclasses
import multiprocessing

import torch
from torch.utils.data import DataLoader

import aiotensor as at

torch.set_default_dtype(torch.float64)
options = {"factor": 3}
torch.patched_one = lambda: torch.ones(())


@dataclasses.dataclass
class Scaled:
    value: int


class Multiples:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.last = index
        return scale(index).value * torch.patched_one()


def scale(number):
    return Scaled(options["factor"] * number)


def configure(worker):
    options["factor"] = 5


@at.offload
def in_children(method):
    assert __file__  # The worker knows it, and yet a child must not run it.
    with multiprocessing.get_context(method).Pool(1) as pool:
        mapped = pool.map_async(scale, [1, 2]).get(60)
    loader = DataLoader(
        Multiples(),
        4,
        num_workers=1,
        worker_init_fn=configure,
        multiprocessing_context=method,
        timeout=60,
    )
    [batch] = loader
    return mapped == [Scaled(3), Scaled(6)], [batch.tolist()], batch.dtype


async def main():
    async with at.spawn(1, devices="cpu") as pool:
        for method in "fork", "spawn":
            print(*await at.rpc_call(pool, in_children, method))


at.run(main())
