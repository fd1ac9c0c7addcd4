"""A script with no guard, whose code runs in the children of a worker."""

import dataclasses
import multiprocessing

from torch.utils.data import DataLoader

import aiotensor as at

FACTOR = 3


@dataclasses.dataclass
class Scaled:
    value: int


class Multiples:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.last = index
        return scale(index).value


def scale(number):
    return Scaled(FACTOR * number)


@at.offload
def in_children(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        mapped = pool.map_async(scale, [1, 2]).get(60)
    loader = DataLoader(Multiples(), 4, num_workers=1, multiprocessing_context=method, timeout=60)
    return mapped == [Scaled(3), Scaled(6)], [batch.tolist() for batch in loader]


async def main():
    async with at.spawn(1, devices="cpu") as pool:
        for method in "fork", "spawn":
            print(*await at.rpc_call(pool, in_children, method))


at.run(main())
