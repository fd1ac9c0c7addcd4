"""Continuous batching with SmolLM2: replies join and leave one running batch.

Each reply is an ordinary loop that awaits `step`, and `batched` merges those calls. The replies
share one KV cache of a fixed size, so a step launches as many kernels for 32 as for one. A reply
reads only what it wrote in its own pages of that cache, and gets the tokens that it would alone.
"""

import random
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import aiotensor as at

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PAGE = 128
"""Tokens in a page of the cache. A step holds up every reply, so it reads one page of a prompt."""
STEP_TOKENS = (32 if DEVICE == "cuda" else 2) * PAGE
"""Tokens in a step. On a CPU each of them takes time, and a larger step gains little."""
USUAL_REPLY = 1024
"""Tokens set aside for a reply with no limit. Past them it takes pages while any are free."""
DRAWS = 1 << 22
"""Rows of noise for sampling, 16 MiB in all. A token rarer than one in so many may be lost."""

service = at.Service()
free_pages: list[int] = []
counts = {"replies": 0, "steps": 0}


def load(replies: int, pages: int) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    install(model, AutoTokenizer.from_pretrained(NAME), replies, pages)


def install(llama: Any, its_tokenizer: Any, replies: int, pages: int) -> None:
    global model, tokenizer, max_replies, context, cache, noise
    from transformers import AttentionInterface

    AttentionInterface.register("shared_cache", attend)
    llama.set_attn_implementation("shared_cache")
    model, tokenizer, config = llama.to(DEVICE).eval(), its_tokenizer, llama.config
    max_replies, context = replies, min(config.max_position_embeddings, pages * PAGE)
    cell = 2, config.num_key_value_heads, config.head_dim  # One token's key and value.
    cache = torch.empty(config.num_hidden_layers, pages * PAGE, *cell, device=DEVICE)
    free_pages.extend(range(pages))
    noise = gumbel_windows(config.vocab_size)


def gumbel_windows(size: int) -> torch.Tensor:
    """Overlapping rows of fixed noise. One lookup gives every reply the row that its seed drew."""
    uniform = torch.rand(DRAWS + size, generator=torch.Generator().manual_seed(0)).clamp(min=1e-9)
    return (-(-uniform.log()).log()).to(DEVICE).unfold(0, size, 1)


@service.expose
def usage() -> dict[str, int]:
    """The replies under way in this worker, the steps that it has run, and its free pages."""
    return {**counts, "free_pages": len(free_pages)}


# One step of many replies


class Step(NamedTuple):
    """All that a step needs of one reply. Running it twice does no harm, so a batch may retry."""

    pages: tuple[int, ...]
    start: int
    tokens: tuple[int, ...]
    temperature: float
    top_p: float
    draw: int


@at.batched(max_size=256, cost=lambda step: len(step.tokens), max_cost=STEP_TOKENS)
@at.offload
@torch.inference_mode()
def step(steps: list[Step], reading: bool) -> list[int]:
    """Each reply's next token. `reading` keeps prompts out of the batches of single tokens."""
    counts["steps"] += 1
    pages, starts, tokens, temperatures, top_ps, draws = zip(*steps, strict=True)
    # A piece of a prompt starts a page. So its padding stays in that page, and is written over.
    ids = padded(tokens)
    positions = on_device(starts)[:, None] + torch.arange(ids.shape[1], device=DEVICE)
    span = torch.arange(max(starts) + ids.shape[1], device=DEVICE)
    own = span.minimum(positions[:, -1:])  # Even a masked cell must hold no NaN.
    cells = padded(pages).gather(1, own // PAGE) * PAGE + own % PAGE
    place = cells.gather(1, positions), cells, span <= positions[:, None, :, None]
    states = model.model(ids, position_ids=positions, use_cache=False, place=place)[0]
    last = states[range(len(steps)), [len(each) - 1 for each in tokens]]
    return sample(model.lm_head(last), temperatures, top_ps, draws).tolist()


def on_device(values: Sequence[Any]) -> torch.Tensor:
    return torch.tensor(values, device=DEVICE)


def padded(rows: Sequence[tuple[int, ...]]) -> torch.Tensor:
    width = max(map(len, rows))
    return on_device([row + (0,) * (width - len(row)) for row in rows])


def attend(
    module: Any, query: Any, key: Any, value: Any, *_: Any, place: Any, **__: Any
) -> tuple[torch.Tensor, None]:
    """One layer's attention, which the model calls with [reply, head, token, channel]."""
    layer, (new_cells, cells, visible) = cache[module.layer_idx], place
    layer[new_cells] = torch.stack((key, value), 1).permute(0, 3, 1, 2, 4)
    gathered = layer.index_select(0, cells.flatten()).unflatten(0, cells.shape)
    keys, values = gathered.permute(2, 0, 3, 1, 4)
    # The heads that share a key are taken as further tokens, so that no key is repeated.
    grouped = query.reshape(*key.shape[:2], -1, key.shape[-1])
    mask = visible.repeat(1, 1, query.shape[1] // key.shape[1], 1)
    mixed = F.scaled_dot_product_attention(grouped, keys, values, mask)
    return mixed.reshape(query.shape).transpose(1, 2), None


def sample(
    logits: Any, temperatures: Sequence[float], top_ps: Sequence[float], draws: Sequence[int]
) -> torch.Tensor:
    """The largest of the logits plus Gumbel noise is a sample of their softmax.

    Unlike a search of summed chances, that is hardly ever changed by another batch's rounding.
    """
    heat = on_device(temperatures)[:, None]
    if cut := [n for n, top_p in enumerate(top_ps) if top_p < 1 and temperatures[n]]:
        ranked = logits[cut].sort(descending=True).values
        chances = (ranked / heat[cut].clamp(min=1e-6)).softmax(-1)
        above = (chances.cumsum(-1)[:, :-1] < on_device(top_ps)[cut, None]).sum(-1, keepdim=True)
        logits[cut] = logits[cut].masked_fill(logits[cut] < ranked.gather(1, above), -torch.inf)
    return (logits + heat * noise[on_device(draws)]).argmax(-1)


# One reply


class TooLong(ValueError):
    """The messages and the reply don't fit in the model's context."""


class Ending(NamedTuple):
    reason: str
    prompt_tokens: int
    reply_tokens: int


@service.expose
async def reply(
    messages: list[dict[str, str]],
    max_tokens: int | None = None,
    stops: Sequence[str] = (),
    temperature: float = 0,
    top_p: float = 1,
    seed: int | None = None,
) -> AsyncIterator[str | Ending]:
    """An empty text once it is accepted; what each step adds, if anything; then an `Ending`."""
    from tokenizers.decoders import DecodeStream

    if counts["replies"] >= max_replies:
        raise at.Overloaded(f"this worker is writing {max_replies} replies")
    counts["replies"] += 1
    pages: list[int] = []
    try:
        tokens = await at.to_thread(tokenize, messages)
        prompt = len(tokens)
        if prompt + (max_tokens or 1) > context:
            raise TooLong(
                f"the messages have {prompt} tokens and the reply needs {max_tokens or 1}, "
                f"but the model's context holds {context}"
            )
        reserve(pages, min(context, prompt + (max_tokens or USUAL_REPLY)))
        yield ""
        chance, decoder = random.Random(seed), DecodeStream(skip_special_tokens=True)
        read, text, sent, reason = 0, "", 0, None
        while reason is None:
            reserve(pages, len(tokens))
            unread = tuple(tokens[read : read + PAGE])
            mine = Step(tuple(pages), read, unread, temperature, top_p, chance.randrange(DRAWS))
            token = await step(mine, len(unread) > 1)
            if (read := read + len(unread)) >= prompt:
                tokens.append(token)
                text += decoder.step(tokenizer.backend_tokenizer, token) or ""
                if token == tokenizer.eos_token_id:
                    reason = "stop"
                elif len(tokens) - prompt == (max_tokens or context - prompt):
                    reason = "length"
            if reason:  # With the half of a character that the decoder may have held back.
                text = tokenizer.backend_tokenizer.decode(tokens[prompt:])
            if found := [index for stop in stops if (index := text.find(stop, sent)) >= 0]:
                text, reason = text[: min(found)], "stop"
            end = len(text) if reason else before_any_stop(text, sent, stops)
            yield text[sent:end]
            sent = end
    finally:
        # A step that still runs for this reply ends before the next owner's first one starts.
        free_pages.extend(pages)
        counts["replies"] -= 1
    yield Ending(reason, prompt, len(tokens) - prompt)


def reserve(pages: list[int], tokens: int) -> None:
    while len(pages) * PAGE < tokens:
        if not free_pages:
            raise at.Overloaded("this worker's cache is full")
        pages.append(free_pages.pop())


def tokenize(messages: list[dict[str, str]]) -> list[int]:
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def before_any_stop(text: str, start: int, stops: Sequence[str]) -> int:
    """Where the end of `text` begins to look like a stop, which later tokens may complete."""
    while start < len(text) and not any(stop.startswith(text[start:]) for stop in stops):
        start += 1
    return start
