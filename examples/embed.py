"""64 tasks await a sentence encoder that a server process holds."""

import argparse
import asyncio
import itertools
import multiprocessing
import tempfile

import torch
from minilm import Encoder

import aiotensor as at

SUBJECTS = "The cat", "A tired nurse", "My neighbour", "The night train"
VERBS = "waits for", "ignores", "dreams about", "finally reaches"
OBJECTS = "the morning", "a small town by the sea", "the end of winter", "dinner"
SENTENCES = [" ".join(words) + "." for words in itertools.product(SUBJECTS, VERBS, OBJECTS)]


def server(address: str, seeded: bool) -> None:
    encoder, service = Encoder(seeded), at.Service()

    @service.expose
    @at.offload
    def embed(sentence: str) -> torch.Tensor:
        return encoder([sentence])[0]

    async def serve() -> None:
        async with at.serve(service, address) as serving:
            await serving.serve_forever()

    at.run(serve())


async def client(address: str, seeded: bool) -> None:
    direct = at.to_thread(lambda: Encoder(seeded)(SENTENCES))
    async with at.connect(address, wait=300) as peer:

        async def embed(sentence: str) -> torch.Tensor:
            return await at.rpc_call(peer, "embed", sentence)

        embeddings = torch.stack(await asyncio.gather(*map(embed, SENTENCES)))
    torch.testing.assert_close(embeddings, await direct, atol=1e-4, rtol=0)
    nearest = (embeddings[1:] @ embeddings[0]).argmax() + 1
    print(f"{len(embeddings)} embeddings on {embeddings.device} match a direct call.")
    print(f"Nearest to {SENTENCES[0]!r}: {SENTENCES[nearest]!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeded", action="store_true", help="seeded weights, with no download")
    seeded = parser.parse_args().seeded
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix://{folder}/embed.sock"
        process = multiprocessing.get_context("spawn").Process(
            target=server, args=(address, seeded)
        )
        process.start()
        try:
            at.run(client(address, seeded))
        finally:
            process.terminate()
            process.join()
