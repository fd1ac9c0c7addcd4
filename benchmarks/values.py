"""Time the codec on the values that ML programs send, beside pickle with out-of-band buffers.

Each figure is one encoding and one decoding, with no transport: neither side copies the elements of
a large tensor or array. The peer is pickle 5, told to keep tensors out of band as torch's RPC does.
It checks nothing, and may run any code.

    python -m benchmarks.values [ROW ...]
"""

import copyreg
import dataclasses
import datetime as dt
import io
import pickle
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import pydantic
import torch
import transformers
from PIL import Image
from tensordict import TensorDict
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.modeling_outputs import BaseModelOutput

from aiotensor._codec import Codec

_SECONDS = 0.5
"""For each row, shared by its three contenders, which take turns."""


class Message(pydantic.BaseModel):
    role: str
    content: str


class Chat(pydantic.BaseModel):
    messages: list[Message]
    temperature: float = 1.0


@dataclasses.dataclass
class Score:
    id: int
    label: str
    score: float


def rows() -> Iterator[tuple[str, Callable[[], Any], Callable[[Any], Any]]]:
    """A name, what makes the value, and what must be equal on arrival."""

    def sums(tensors: Any) -> Any:
        return [(name, each.shape, each.sum().item()) for name, each in tensors.items()]

    def resnet() -> Any:
        return transformers.ResNetModel(transformers.ResNetConfig()).state_dict()

    def minilm() -> Any:
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
        return transformers.BertModel(transformers.BertConfig(**sizes)).state_dict()

    def tokens() -> Any:
        tokenizer = Tokenizer(models.WordLevel({"?": 0}, "?"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        encodings = tokenizer.encode_batch(["word " * 32] * 8)
        return transformers.BatchEncoding({"ids": [e.ids for e in encodings]}, encodings, "pt")

    def output() -> Any:
        return BaseModelOutput(last_hidden_state=torch.rand(1, 32, 384))

    def rollout() -> Any:
        step = {"observation": torch.rand(256, 64), "reward": torch.rand(256, 1)}
        return TensorDict({"action": torch.rand(256, 8), "next": step}, [256])

    def image() -> Any:
        Image.effect_noise((640, 480), 50).convert("RGB").save(file := io.BytesIO(), "JPEG")
        return Image.open(file)

    def frame() -> Any:
        numbers = pd.DataFrame(np.random.default_rng(0).random((10_000, 16)))
        return numbers.assign(id=np.arange(10_000), label=[f"row {n}" for n in range(10_000)])

    def chat() -> Any:
        return Chat(messages=[Message(role="user", content=f"line {n}") for n in range(20)])

    def token_ids() -> Any:
        random = np.random.default_rng(0)
        return [random.integers(30_000, size=size).tolist() for size in range(20, 420)]

    def sentences() -> Any:
        return [f"sentence number {n} " * (1 + n % 4) for n in range(10_000)]

    def scores() -> Any:
        return [Score(n, f"row {n}", n / 3) for n in range(10_000)]

    def boxes() -> Any:
        return [{"id": n, "box": (n / 3, n / 5, 1.0, 2.0), "label": "cat"} for n in range(10_000)]

    def vocabulary() -> Any:
        return {f"word {n}": n for n in range(30_000)}

    def edges() -> Any:
        return {(n, n * 7 % 1000) for n in range(10_000)}

    def embedding() -> Any:
        return tuple(np.random.default_rng(0).random(50_000).tolist())

    def events() -> Any:
        start = dt.datetime(2024, 1, 1)
        return [{"at": start + dt.timedelta(0, n), "loss": np.float32(n)} for n in range(5000)]

    yield "resnet50", resnet, sums
    yield "minilm", minilm, sums
    yield "BatchEncoding", tokens, lambda batch: (sums(batch), batch.word_ids(7))
    yield "ModelOutput", output, sums
    yield "TensorDict", rollout, lambda td: sums(td.flatten_keys())
    yield "image", image, lambda image: image.tobytes()
    yield "DataFrame", frame, lambda frame: frame.to_dict("list")
    yield "pydantic", chat, lambda chat: chat
    for make in token_ids, sentences, scores, boxes, vocabulary, edges, embedding, events:
        yield make.__name__, make, lambda items: items


def _tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(array)


def by_pickle(value: Any) -> Any:
    file, buffers = io.BytesIO(), []
    pickler = pickle.Pickler(file, 5, buffer_callback=buffers.append)
    tensors = {torch.Tensor: lambda tensor: (_tensor, (tensor.numpy(),))}
    pickler.dispatch_table = copyreg.dispatch_table | tensors
    pickler.dump(value)
    return pickle.loads(file.getvalue(), buffers=buffers)


def by_codec(codec: Codec, value: Any) -> Callable[[Any], Any]:
    """The parts arrive in buffers that were filled beforehand, which is the transport's work."""
    flat = [part.tensor.contiguous().view(-1).view(torch.uint8) for part in codec.encode(value)[1]]
    buffers = [memoryview(each.numpy().copy()) for each in flat]
    return lambda value: codec.decode(codec.encode(value)[0], buffers)


def main() -> None:
    torch.set_num_threads(1)
    print(
        "| Value | pickle, µs | Annotated, µs | Ratio | Trusted, µs | Ratio |\n" + "|---" * 6 + "|"
    )
    for name, make, show in rows():
        if sys.argv[1:] and name not in sys.argv:
            continue
        value = make()
        codecs = Codec([type(value), Score]), Codec(trusted=True)
        contenders = [by_pickle, *(by_codec(codec, value) for codec in codecs)]
        for carry in contenders:
            if show(carry(value)) != show(value):
                raise AssertionError(f"{name} arrived changed")
        times: list[list[float]] = [[] for _ in contenders]
        end = time.perf_counter() + _SECONDS
        while time.perf_counter() < end:
            for carry, taken in zip(contenders, times, strict=True):
                start = time.perf_counter()
                carry(value)
                taken.append((time.perf_counter() - start) * 1e6)
        medians = list(map(statistics.median, times))
        cells = [f"{m:,.0f} (worst {max(t):,.0f})" for m, t in zip(medians, times, strict=True)]
        ratios = [f"{medians[0] / median:.2f}x" for median in medians]
        print(f"| {name} | {cells[0]} | {cells[1]} | {ratios[1]} | {cells[2]} | {ratios[2]} |")


if __name__ == "__main__":
    main()
