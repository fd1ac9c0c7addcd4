"""The chat example's continuous batching. Run: python -m benchmarks.chat

Streams from a worker process, with seeded fp32 weights in SmolLM2-135M's shape: it needs no
download and no HTTP library. Its peers are a thread and a cache for each reply, which is how the
example worked before it was batched, and transformers' `generate` on one padded batch, which
neither streams nor lets a reply join. Decoding is greedy, and the replies are compared.
"""

import argparse
import asyncio
import inspect
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack
from typing import Any

import torch

import aiotensor as at
from benchmarks.tables import header, row
from examples import smollm
from examples.smollm import DEVICE

SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "initializer_range": 1 / 24,
    "tie_word_embeddings": True,
    "eos_token_id": None,
}
RUNS = 3
AGREEMENT = 0.85
"""Of the replies. Random weights leave near ties, which another order of sums may turn."""

Reply = list[int]
Way = Callable[[at.Pool, list[list[int]], int], Awaitable[list[Reply]]]

peers = at.Service()


def seeded_model() -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    with torch.device(DEVICE):
        return LlamaForCausalLM(LlamaConfig(**SHAPE)).eval()


def load_example(replies: int) -> None:
    """With a tokenizer whose words are the numbers of its tokens."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(n): n for n in range(SHAPE["vocab_size"])}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = "{{ messages[0]['content'] }}"
    smollm.install(seeded_model(), tokenizer, replies, pages=2 * replies)


def load_peers() -> None:
    global model
    model = seeded_model()


@peers.expose
class Generation:
    """Each remote object has a thread of its own."""

    @at.offload
    @torch.inference_mode()
    def tokens(self, unread: list[int], count: int) -> Iterator[int]:
        from transformers import DynamicCache

        renamed = "cache" in inspect.signature(model.forward).parameters
        cache = {"cache" if renamed else "past_key_values": DynamicCache()}
        for _ in range(count):
            ids = torch.tensor([unread], device=DEVICE)
            unread = [int(model(ids, **cache, logits_to_keep=1).logits.argmax())]
            yield unread[0]


@peers.expose
@at.offload
def generate(prompts: list[list[int]], count: int) -> list[Reply]:
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(each)) + each for each in prompts], device=DEVICE)
    options = {"max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
    return model.generate(ids, attention_mask=(ids > 0).long(), **options)[:, width:].tolist()


async def batched(pool: at.Pool, prompts: list[list[int]], count: int) -> list[Reply]:
    async def one(prompt: list[int]) -> Reply:
        messages = [{"role": "user", "content": " ".join(map(str, prompt))}]
        async with at.rpc_stream(pool, smollm.reply, messages, count) as stream:
            *pieces, _ = [piece async for piece in stream]
        return list(map(int, "".join(pieces).split()))

    return await asyncio.gather(*map(one, prompts))


async def threaded(pool: at.Pool, prompts: list[list[int]], count: int) -> list[Reply]:
    async def one(prompt: list[int]) -> Reply:
        async with (
            at.remote(pool, Generation) as generation,
            at.rpc_stream(generation, Generation.tokens, prompt, count) as stream,
        ):
            return [token async for token in stream]

    return await asyncio.gather(*map(one, prompts))


async def padded(pool: at.Pool, prompts: list[list[int]], count: int) -> list[Reply]:
    return await at.rpc_call(pool, generate, prompts, count)


async def compare(streams: int, seconds: float) -> None:
    chance = random.Random(0)
    words = range(1, SHAPE["vocab_size"])
    prompts = [chance.choices(words, k=chance.randint(8, 48)) for _ in range(streams)]

    async def timed(way: Way, pool: at.Pool, count: int) -> tuple[float, list[Reply]]:
        start = time.perf_counter()
        replies = await way(pool, prompts, count)
        if any(len(reply) != count for reply in replies):
            raise SystemExit(f"{way.__name__} gave a reply of the wrong length")
        return streams * count / (time.perf_counter() - start), replies

    async def measure(name: str, way: Way, seconds: float) -> float:
        """Replies are as long as the peer can write in `seconds`. Gives the share that agree."""
        await timed(way, theirs, 1)
        count = min(128, max(4, int((await timed(way, theirs, 2))[0] * seconds / streams)))
        rates, peer_rates, equal = [], [], streams
        for _ in range(RUNS):
            peer_rate, expected = await timed(way, theirs, count)
            rate, replies = await timed(batched, ours, count)
            rates.append(rate)
            peer_rates.append(peer_rate)
            equal = min(equal, sum(a == b for a, b in zip(replies, expected, strict=True)))
        ratios = [a / b for a, b in zip(rates, peer_rates, strict=True)]
        cells = [f"{statistics.median(each):.0f} ({min(each):.0f})" for each in (rates, peer_rates)]
        ratio = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}x)"
        row(name, count, *cells, ratio, f"{equal} of {streams}")
        return equal / streams

    async with AsyncExitStack() as stack:
        pools = (
            at.spawn(1, smollm.service, init=lambda: load_example(streams)),
            at.spawn(1, peers, init=load_peers),
        )
        ours, theirs = await asyncio.gather(*pools)
        stack.push_async_callback(ours.aclose)
        stack.push_async_callback(theirs.aclose)
        await timed(batched, ours, 2)
        print(f"{streams} streams on {DEVICE}, prompts included: median (worst) of {RUNS} runs")
        header("Peer", "Tokens a reply", "Tokens/s", "Peer's tokens/s", "Ratio", "Equal replies")
        agreed = [
            await measure("A thread for each reply", threaded, seconds),
            await measure("`generate`, one padded batch", padded, seconds / 3),
        ]
    if min(agreed) < AGREEMENT:
        raise SystemExit("the replies differ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=5, help="for a run of the slower peer")
    options = parser.parse_args()
    at.run(compare(options.streams, options.seconds))


if __name__ == "__main__":
    main()
