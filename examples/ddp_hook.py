"""Train with DDP, sending gradients as 8-bit integers from an async hook.

torchrun --nproc-per-node 2 examples/ddp_hook.py
"""

import copy
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import aiotensor as at

STEPS = 30


@dataclass
class Grid:
    """The steps that all ranks round to. They are coarse enough for the sum to fit in int8."""

    step: torch.Tensor
    ranks: int

    def encode(self, gradients: torch.Tensor) -> torch.Tensor:
        return (gradients / self.step).round().to(torch.int8)

    def decode_mean(self, total: torch.Tensor) -> torch.Tensor:
        return total * self.step / self.ranks


async def int8_hook(grids: list[Grid], bucket: dist.GradBucket) -> torch.Tensor:
    gradients, ranks = bucket.buffer(), dist.get_world_size()
    peak = await at.dist.all_reduce(gradients.abs().max(), dist.ReduceOp.MAX)
    grid = Grid(peak.clamp_min(1e-20) / (127 // ranks), ranks)
    grids.append(grid)
    return grid.decode_mean(await at.dist.all_reduce(grid.encode(gradients)))


def train(rank: int) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    teacher = torch.nn.Linear(32, 1).to(device).requires_grad_(False)
    net = torch.nn.Sequential(
        torch.nn.Linear(32, 256),
        torch.nn.Tanh(),
        torch.nn.Linear(256, 256),
        torch.nn.Linear(256, 1),
    ).to(device)
    stock = DistributedDataParallel(copy.deepcopy(net))
    model = DistributedDataParallel(net, bucket_cap_mb=0.1)
    grids: list[Grid] = []
    model.register_comm_hook(grids, at.dist.comm_hook(int8_hook))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

    torch.manual_seed(1 + rank)
    losses, worst = [], 0.0
    for _ in range(STEPS):
        x = torch.randn(64, 32, device=device)
        stock.load_state_dict(model.state_dict())
        grids.clear()
        for each in (stock, model):
            each.zero_grad()
            loss = torch.nn.functional.mse_loss(each(x), teacher(x))
            loss.backward()
        pairs = zip(model.parameters(), stock.parameters(), strict=True)
        error = max((ours.grad - exact.grad).abs().max() for ours, exact in pairs)
        worst = max(worst, float(error / max(grid.step for grid in grids)))
        losses.append(loss.item())
        optimizer.step()

    if rank == 0:
        print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f}")
        print(f"gradients differ from the stock hook's by at most {worst:.3f} steps of the grid")


async def main() -> None:
    async with at.join() as job:
        await at.to_thread(train, job.rank)


if __name__ == "__main__":
    at.run(main())
