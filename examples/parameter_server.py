"""Trainers push gradients to a parameter server, and pull the weights that they lead to.

python examples/parameter_server.py

The server is a remote object in the first worker. The others get its handle as an argument, so
their tensors never pass through this process. It takes one step when every trainer has pushed, so
the result is that of one process that trains on all the data, which this then checks.
"""

import asyncio

import torch

import aiotensor as at

TRAINERS = 2
STEPS = 60

Tensors = dict[str, torch.Tensor]


def new_model() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))


def new_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def loss_on(model: torch.nn.Module, shard: int, step: int) -> torch.Tensor:
    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(step * TRAINERS + shard))
    return torch.nn.functional.mse_loss(model(x), x[:, :4].sum(1, keepdim=True).sin())


class ParameterServer:
    def __init__(self) -> None:
        self.model = new_model()
        self.optimizer = new_optimizer(self.model)
        self.pushes: list[Tensors] = []
        self.stepped = asyncio.Event()

    def pull(self) -> Tensors:
        """A reply is captured as it is returned, so the live weights will do."""
        return self.model.state_dict()

    async def push(self, gradients: Tensors) -> Tensors:
        """Wait for the other trainers' gradients, and give the weights after the step."""
        self.pushes.append(gradients)
        stepped = self.stepped
        if len(self.pushes) == TRAINERS:
            for name, parameter in self.model.named_parameters():
                parameter.grad = sum(push[name] for push in self.pushes) / TRAINERS
            self.optimizer.step()
            self.pushes, self.stepped = [], asyncio.Event()
            stepped.set()
        await stepped.wait()
        return self.pull()


async def train(server: at.RemoteObject[ParameterServer], shard: int) -> list[float]:
    model, losses = new_model(), []
    weights = await at.rpc_call(server, ParameterServer.pull)
    for step in range(STEPS):
        model.load_state_dict(weights)
        model.zero_grad()
        loss = loss_on(model, shard, step)
        loss.backward()
        losses.append(loss.item())
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
        weights = await at.rpc_call(server, ParameterServer.push, gradients)
    return losses


def train_alone() -> Tensors:
    model = new_model()
    optimizer = new_optimizer(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        (sum(loss_on(model, shard, step) for shard in range(TRAINERS)) / TRAINERS).backward()
        optimizer.step()
    return model.state_dict()


async def main() -> None:
    async with at.spawn(1 + TRAINERS, devices="cpu") as pool:
        home, *trainers = pool
        async with at.remote(home, ParameterServer) as server:
            calls = [at.rpc_call(worker, train, server, n) for n, worker in enumerate(trainers)]
            losses, *_ = await asyncio.gather(*calls)
            weights = await at.rpc_call(server, ParameterServer.pull)
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    torch.testing.assert_close(weights, train_alone(), rtol=1e-3, atol=1e-4)
    print(f"{TRAINERS} trainers reached the weights of one process")


if __name__ == "__main__":
    at.run(main())
