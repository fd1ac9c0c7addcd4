"""The models, with seeded weights, and what their clients send."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torchvision.models import resnet50
from transformers import BertConfig, BertModel, RobertaConfig, RobertaModel

DEVICE, BATCH = "cuda", 64
ITEMS = 1024

Model = Callable[[Any], torch.Tensor]
"""Takes a batch on the device."""


@dataclass
class Workload:
    name: str
    model: Model
    items: list[Any]
    widths: tuple[int, ...] = ()
    """For sentences: the lengths for which the hand-written server has graphs."""

    def expected(self) -> torch.Tensor:
        """Each item's result. Sentences run with no padding, beside others of their length."""
        groups: dict[int, list[int]] = {}
        for index, item in enumerate(self.items):
            key = len(item["input_ids"]) if self.widths else index // BATCH
            groups.setdefault(key, []).append(index)
        rows = {}
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
            for group in groups.values():
                batch = torch.utils.data.default_collate([self.items[index] for index in group])
                rows.update(zip(group, self.model(on_device(batch)).cpu(), strict=True))
        return torch.stack([rows[index] for index in range(len(self.items))]).float()


def on_device(batch: Any) -> Any:
    if isinstance(batch, dict):
        return {key: each.to(DEVICE, non_blocking=True) for key, each in batch.items()}
    return batch.to(DEVICE, non_blocking=True)


def _encoder(network: torch.nn.Module) -> Model:
    @torch.inference_mode()
    def embed(tokens: dict[str, torch.Tensor]) -> torch.Tensor:
        mask = tokens["attention_mask"].unsqueeze(-1)
        return (network(**tokens).last_hidden_state.float() * mask).sum(1) / mask.sum(1)

    return embed


def sentences(lengths: Any) -> list[dict[str, torch.Tensor]]:
    seed = torch.Generator().manual_seed(0)
    ids = [torch.randint(1000, 30000, (int(length),), generator=seed) for length in lengths]
    return [{"input_ids": each, "attention_mask": torch.ones_like(each)} for each in ids]


def minilm_items() -> list[dict[str, torch.Tensor]]:
    """4 to 128 tokens, log-normal with a median of 27."""
    return sentences(numpy.random.default_rng(0).lognormal(numpy.log(27), 0.7, ITEMS).clip(4, 128))


def minilm() -> Workload:
    torch.manual_seed(0)
    shape = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    with torch.device(DEVICE):
        network = BertModel(BertConfig(num_attention_heads=12, **shape)).half().eval()
    return Workload("MiniLM-sized", _encoder(network), minilm_items(), (16, 32, 64, 128))


def roberta() -> Workload:
    """A larger model in bfloat16. Four items in five are queries, and the rest are passages."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        network = RobertaModel(RobertaConfig(max_position_embeddings=514)).bfloat16().eval()
    random = numpy.random.default_rng(0)
    queries, passages = random.integers(5, 21, ITEMS), random.integers(100, 385, ITEMS)
    items = sentences(numpy.where(random.random(ITEMS) < 0.8, queries, passages))
    return Workload("RoBERTa-base", _encoder(network), items, (32, 128, 256, 384))


def resnet() -> Workload:
    torch.manual_seed(0)
    network = resnet50(zero_init_residual=True).to(DEVICE, torch.float16).eval()
    images = (torch.randn(256, 3, 224, 224) * torch.rand(256, 3, 1, 1)).half()
    return Workload("ResNet-50", torch.inference_mode()(network.forward), [*images])
