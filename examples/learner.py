"""Actors fill one replay buffer through its handle, while a learner trains on samples of it.

python examples/learner.py
torchrun --nproc-per-node 3 examples/learner.py

The game is to pick the largest of four numbers. The buffer lives in the first worker, and the games
go from each actor straight to it. Under torchrun rank 0 learns, and the others are the workers.
"""

import argparse
import asyncio
import os

import torch

import aiotensor as at

ARMS = 4
ROUNDS = 40
EXPLORE = 0.2

Games = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
"""The numbers shown, the one picked, and the reward."""


def network() -> torch.nn.Module:
    """Gives each pick's expected reward."""
    return torch.nn.Sequential(
        torch.nn.Linear(ARMS, 32), torch.nn.ReLU(), torch.nn.Linear(32, ARMS)
    )


class ReplayBuffer:
    """The latest games. Its methods run one at a time, on its worker's loop, so it has no lock."""

    def __init__(self, capacity: int) -> None:
        self.columns = (
            torch.empty(capacity, ARMS),
            torch.empty(capacity, dtype=torch.long),
            torch.empty(capacity),
        )
        self.capacity, self.added = capacity, 0
        self.sources: set[int] = set()

    def add(self, games: Games, source: int) -> None:
        rows = (self.added + torch.arange(len(games[0]))) % self.capacity
        for column, new in zip(self.columns, games, strict=True):
            column[rows] = new
        self.added += len(rows)
        self.sources.add(source)

    def sample(self, size: int) -> Games:
        rows = torch.randint(min(self.added, self.capacity), (size,))
        numbers, picks, rewards = self.columns
        return numbers[rows], picks[rows], rewards[rows]

    def totals(self) -> tuple[int, int]:
        return self.added, len(self.sources)


class Actor:
    def __init__(self, number: int, buffer: at.RemoteObject[ReplayBuffer]) -> None:
        self.number, self.buffer, self.values = number, buffer, network()

    async def play(self, weights: dict[str, torch.Tensor], games: int) -> float:
        """Add games to the buffer, and give the share that it would win without exploring."""
        self.values.load_state_dict(weights)
        numbers = torch.randn(games, ARMS)
        with torch.no_grad():
            best = self.values(numbers).argmax(1)
        picks = torch.where(torch.rand(games) < EXPLORE, torch.randint(ARMS, (games,)), best)
        rewards = (picks == numbers.argmax(1)).float()
        await at.rpc_call(self.buffer, ReplayBuffer.add, (numbers, picks, rewards), self.number)
        return (best == numbers.argmax(1)).float().mean().item()


async def learn(workers: list[at.Target]) -> None:
    torch.manual_seed(0)
    values = network()
    optimizer = torch.optim.Adam(values.parameters(), lr=0.03)
    async with at.remote(workers[0], ReplayBuffer, 8192) as buffer:
        actors = [await at.remote(worker, Actor, n, buffer) for n, worker in enumerate(workers)]
        wins = [await at.rpc_all(actors, Actor.play, values.state_dict(), 256)]
        for _ in range(ROUNDS):
            # The weights are captured here, so training goes on while the actors play.
            playing = at.rpc_all(actors, Actor.play, values.state_dict(), 256)
            samples = [at.rpc_call(buffer, ReplayBuffer.sample, 256) for _ in range(4)]
            for numbers, picks, rewards in await asyncio.gather(*samples):
                expected = values(numbers).gather(1, picks[:, None])[:, 0]
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(expected, rewards).backward()
                optimizer.step()
            wins.append(await playing)
        games, sources = await at.rpc_call(buffer, ReplayBuffer.totals)
    print(f"win rate {max(wins[0]):.2f} -> {min(wins[-1]):.2f}")
    print(f"{sources} actors put {games} games in one buffer")


async def main(trusted_network: bool) -> None:
    if "RANK" not in os.environ:
        async with at.spawn(2, devices="cpu") as pool:
            await learn(list(pool))
        return
    async with at.join(ssl=False if trusted_network else None) as job:
        if job.size < 2:
            raise SystemExit("this needs a learner and a worker: use --nproc-per-node 2 or more")
        if job.rank == 0:  # The others serve until it leaves.
            await learn(list(job)[1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--trusted-network",
        action="store_true",
        help="run on several hosts without TLS; each also needs the same AIOTENSOR_SECRET",
    )
    at.run(main(parser.parse_args().trusted_network))
