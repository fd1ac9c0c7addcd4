"""ResNet-50 as a sequence of layers, from a batch of RGB bytes to logits."""

from typing import Any

import torch
from torch import nn

NAME = "microsoft/resnet-50"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIDE = 224
CLASSES = 1000


class Normalize(nn.Module):
    """Images travel as bytes, a quarter of the size of floats, and are scaled on the device."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor([0.485, 0.456, 0.406]))
        self.register_buffer("std", 255 * torch.tensor([0.229, 0.224, 0.225]))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return ((images - self.mean) / self.std).permute(0, 3, 1, 2)


class Model:
    """The layers in `part`; with `seeded`, they have seeded weights and need no download."""

    def __init__(self, part: slice = slice(None), seeded: bool = False) -> None:
        from transformers import ResNetConfig, ResNetForImageClassification

        if seeded:
            torch.manual_seed(0)
            model = ResNetForImageClassification(ResNetConfig(num_labels=CLASSES))
        else:
            model = ResNetForImageClassification.from_pretrained(NAME)
        net = model.resnet
        layers = [Normalize(), net.embedder, *net.encoder.stages, net.pooler, model.classifier]
        self.layers = nn.Sequential(*layers[part]).to(DEVICE).eval()
        self.labels = model.config.id2label

    @torch.inference_mode()
    def __call__(self, batch: torch.Tensor) -> torch.Tensor:
        return self.layers(batch)

    def best(self, logits: torch.Tensor, top: int) -> list[dict[str, Any]]:
        """The likeliest classes of one image, from its logits on the CPU."""
        scores, classes = logits.softmax(-1).topk(top)
        return [
            {"class": index, "label": self.labels[index], "score": score}
            for index, score in zip(classes.tolist(), scores.tolist(), strict=True)
        ]
