"""A model trains in two stages, each in a worker with an optimizer of its own.

A batch is cut into micro-batches that are all in flight at once, so that both stages have work.
At the end, the losses and weights are compared with those of the same training in one process.
"""

import asyncio
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import aiotensor as at

STEPS, BATCH, MICRO_BATCHES = 30, 128, 4
FEATURES, HIDDEN, CLASSES = 16, 64, 4
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

service = at.Service()


def layers(stage: int) -> nn.Module:
    torch.manual_seed(stage)
    if stage == 0:
        return nn.Sequential(nn.Linear(FEATURES, HIDDEN), nn.Tanh()).to(DEVICE)
    return nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, CLASSES)).to(
        DEVICE
    )


def optimizer_of(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)


def batches() -> Iterator[tuple[Tensor, Tensor]]:
    """The class of a row is the place of the largest among its first few numbers."""
    seeded = torch.Generator().manual_seed(0)
    for _ in range(STEPS):
        rows = torch.randn(BATCH, FEATURES, generator=seeded).to(DEVICE)
        yield rows, rows[:, :CLASSES].argmax(1)


@service.expose
class Stage:
    """Its offloaded methods and its backward passes take turns, so a step sees whole gradients."""

    def __init__(self, stage: int) -> None:
        self.model = layers(stage)
        self.optimizer = optimizer_of(self.model)

    @at.offload
    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)

    @at.offload
    def step(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    @at.offload
    def weights(self) -> list[Tensor]:
        return [each.detach() for each in self.model.parameters()]


async def micro_batch(stages: list[at.Target], x: Tensor, labels: Tensor) -> Tensor:
    for stage in stages:
        x = await at.rpc_call(stage, "forward", x)
    loss = nn.functional.cross_entropy(x, labels) / MICRO_BATCHES
    await at.backward(loss)
    return loss.detach()


async def train_in_stages() -> tuple[Tensor, list[Tensor]]:
    losses = []
    async with (
        at.spawn(2, service) as pool,
        at.remote(pool[0].with_options(grad=True), Stage, 0) as first,
        at.remote(pool[1].with_options(grad=True), Stage, 1) as second,
    ):
        stages: list[at.Target] = [first, second]
        for rows, labels in batches():
            pieces = zip(rows.chunk(MICRO_BATCHES), labels.chunk(MICRO_BATCHES), strict=True)
            losses.append(
                sum(await asyncio.gather(*(micro_batch(stages, *each) for each in pieces)))
            )
            await asyncio.gather(*(at.rpc_call(stage, "step") for stage in stages))
        weights = [each for stage in stages for each in await at.rpc_call(stage, "weights")]
    return torch.stack(losses), weights


def train_in_one_process() -> tuple[Tensor, list[Tensor]]:
    model, losses = nn.Sequential(layers(0), layers(1)), []
    optimizer = optimizer_of(model)
    for rows, labels in batches():
        loss = nn.functional.cross_entropy(model(rows), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses), [each.detach() for each in model.parameters()]


if __name__ == "__main__":
    losses, weights = at.run(train_in_stages())
    torch.testing.assert_close((losses, weights), train_in_one_process(), rtol=1e-3, atol=1e-4)
    print(f"loss {losses[0]:.2f} -> {losses[-1]:.2f} in {STEPS} steps on {DEVICE}")
    print("The two stages' losses and weights match those of one process.")
