"""Greedy generation with SmolLM2. One `Generation` owns one reply's KV cache."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from web import Refused

import aiotensor as at

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPT_STEP = 128
"""A forward pass can't be interrupted, so a long prompt is read this many tokens at a time."""

service = at.Service()
caches: weakref.WeakSet[Any] = weakref.WeakSet()
steps = 0


def load() -> None:
    global model, tokenizer
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(DEVICE)


@service.expose
def usage() -> dict[str, int]:
    """The KV caches that this worker holds, and the forward passes that it has run."""
    return {"caches": len(caches), "steps": steps}


@service.expose
class Generation:
    """Its offloaded methods have a thread of their own, so replies advance side by side."""

    @at.offload
    def __init__(self, messages: list[dict[str, str]], max_tokens: int | None) -> None:
        from transformers import DynamicCache

        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        self.prompt = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        context = model.config.max_position_embeddings
        room = context - len(self.prompt)
        if room < (max_tokens or 1):
            raise Refused(
                f"the messages have {len(self.prompt)} tokens and the reply needs "
                f"{max_tokens or 1}, but the model's context holds {context}"
            )
        self.max_tokens = max_tokens or room
        self.reply: list[int] = []
        self.cache = DynamicCache()
        caches.add(self.cache)

    @at.offload
    @torch.inference_mode()
    def text(self) -> Iterator[str]:
        """What each forward pass adds: nothing while it reads the prompt, or half a character."""
        from tokenizers.decoders import DecodeStream

        unread = self.prompt
        while len(unread) > PROMPT_STEP:
            self._next_token(unread[:PROMPT_STEP])
            unread = unread[PROMPT_STEP:]
            yield ""
        decoder, sent = DecodeStream(skip_special_tokens=True), 0
        while len(self.reply) < self.max_tokens and not self._stopped():
            token = self._next_token(self.reply[-1:] or unread)
            self.reply.append(token)
            piece = decoder.step(tokenizer.backend_tokenizer, token) or ""
            sent += len(piece)
            yield piece
        yield tokenizer.backend_tokenizer.decode(self.reply)[sent:]

    def outcome(self) -> tuple[str, int, int]:
        """Why the reply ended, and the counts of tokens in the prompt and the reply."""
        return "stop" if self._stopped() else "length", len(self.prompt), len(self.reply)

    def _stopped(self) -> bool:
        return self.reply[-1:] == [tokenizer.eos_token_id]

    def _next_token(self, tokens: list[int]) -> int:
        global steps
        steps += 1
        ids = torch.tensor([tokens], device=DEVICE)
        return int(model(ids, cache=self.cache, logits_to_keep=1).logits.argmax())
