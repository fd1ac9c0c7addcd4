"""Call a model in another process, on the GPU if there is one."""

import torch

import aiotensor as at

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
service = at.Service()


def load() -> None:
    global model
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
    model.to(DEVICE)


@service.expose
@at.offload
@torch.inference_mode()
def classify(features: torch.Tensor) -> torch.Tensor:
    return model(features.to(DEVICE)).softmax(-1)


async def main() -> None:
    async with at.spawn(1, service, init=load) as pool:
        features = await at.to(torch.randn(3, 16), DEVICE)
        scores = await at.rpc_call(pool, classify, features)
        labels = await at.ready(scores).then(lambda scores: scores.argmax(-1))
        print(f"process {pool[0].pid} on {scores.device}:", (await at.to(labels, "cpu")).tolist())


if __name__ == "__main__":
    at.run(main())
