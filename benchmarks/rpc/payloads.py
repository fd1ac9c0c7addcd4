"""What is sent, and the check on what comes back."""

from typing import Any

import numpy as np
import torch

from benchmarks.rpc.rows import Payload


def make(payload: Payload, seed: int) -> Any:
    """A value of the payload's kind, whose contents depend on `seed`."""
    kind, size = payload
    random = np.random.default_rng(seed)

    def floats(nbytes: int) -> torch.Tensor:
        # Filled in place, so that making it sets no peak in memory.
        tensor = torch.empty(nbytes // 4)
        random.random(dtype=np.float32, out=tensor.numpy())
        return tensor

    match kind:
        case "nothing":
            return None
        case "tensor":
            return floats(size)
        case "cuda":
            return floats(size).cuda()
        case "bfloat16":
            return floats(2 * size).bfloat16()
        case "stepped":
            return floats(2 * size)[::2]
        case "transposed":
            return floats(size).view(512, -1).T
        case "dict":
            return {f"layer{n}": floats(size) for n in range(200)}
        case "state_dict":
            torch.manual_seed(seed)
            layer = torch.nn.TransformerEncoderLayer(384, 12, 1536, batch_first=True)
            return torch.nn.TransformerEncoder(layer, size).state_dict()
        case "resnet50" | "minilm":
            import transformers as hf

            torch.manual_seed(seed)
            if kind == "resnet50":
                return hf.ResNetModel(hf.ResNetConfig()).state_dict()
            sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
            return hf.BertModel(hf.BertConfig(**sizes)).state_dict()
        case "floats":
            return random.random(size).tolist()
        case "records":
            return [{"id": n, "name": f"row {n}", "score": random.random()} for n in range(size)]
        case "text":
            return random.bytes(size // 2).hex()
    raise ValueError(f"no payload is called {kind!r}")


def check(reply: Any, sent: Any) -> None:
    if not _same(reply, sent):
        raise AssertionError("a reply differs from what was sent")


def _same(reply: Any, sent: Any) -> bool:
    if type(reply) is not type(sent):
        return False
    if isinstance(sent, dict):
        return list(reply) == list(sent) and all(map(_same, reply.values(), sent.values()))
    if not isinstance(sent, torch.Tensor):
        return bool(reply == sent)
    if (reply.dtype, reply.shape, reply.device) != (sent.dtype, sent.shape, sent.device):
        return False
    if sent.is_cuda:
        return torch.equal(reply, sent)
    if sent.dtype is torch.bfloat16:
        reply, sent = reply.view(torch.int16), sent.view(torch.int16)
    # Not torch.equal: its threads would go on spinning into the next timed call.
    return bool((reply.numpy() == sent.numpy()).all())
