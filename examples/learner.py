"""A learner pushes new weights to rollout workers, which keep answering calls meanwhile.

torchrun --nproc-per-node 3 examples/learner.py

Rank 0 learns, by REINFORCE, to pick the largest of four numbers. The other ranks play.
"""

import asyncio

import torch

import aiotensor as at

UPDATES = 40
ARMS = 4

service = at.Service()
policy = torch.nn.Linear(ARMS, ARMS)
version = 0


@service.expose
def rollout(games: int) -> tuple[int, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Play with the newest weights that have arrived."""
    with torch.no_grad():
        numbers = torch.randn(games, ARMS)
        picks = torch.distributions.Categorical(logits=policy(numbers)).sample()
    return version, numbers, picks, (picks == numbers.argmax(1)).float()


async def follow_the_learner() -> None:
    """The wait for weights never holds the loop, and no call sees half of an update."""
    global version
    while update := await at.dist.broadcast_object(None, src=0):
        version, weights = update
        policy.load_state_dict(weights)


async def learn(workers: range) -> None:
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.2)
    pushes, wins, seen = [], [], set()
    for update in range(1, UPDATES + 1):
        # The weights are captured here, so training may go on while they travel.
        pushes.append(at.dist.broadcast_object((update, policy.state_dict()), src=0))
        played = await asyncio.gather(*(at.rpc_call(rank, rollout, 256) for rank in workers))
        versions, *columns = zip(*played, strict=True)
        numbers, picks, rewards = map(torch.cat, columns)
        seen.update(versions)
        wins.append(rewards.mean().item())

        log_chances = torch.distributions.Categorical(logits=policy(numbers)).log_prob(picks)
        optimizer.zero_grad()
        (log_chances * (rewards.mean() - rewards)).mean().backward()
        optimizer.step()

    await asyncio.gather(*pushes, at.dist.broadcast_object(None, src=0))
    print(f"win rate {wins[0]:.2f} -> {wins[-1]:.2f}")
    print(f"{len(workers)} workers answered with {len(seen)} versions of the weights")


async def main() -> None:
    async with at.join(service) as job:
        if job.size < 2:
            raise SystemExit("this needs a learner and a worker: use --nproc-per-node 2 or more")
        await (learn(range(1, job.size)) if job.rank == 0 else follow_the_learner())


if __name__ == "__main__":
    at.run(main())
