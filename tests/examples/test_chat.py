"""One server for all tests. The last one kills its worker."""

import functools
import os
import signal
from contextlib import ExitStack

import pytest
import torch

from tests.examples.support import PATIENCE, Server, refusal, until

pytestmark = [pytest.mark.hub, pytest.mark.timeout(PATIENCE)]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATH = "/v1/chat/completions"
PAGES = 64
LONG_REPLY = "Write a long story about a lighthouse keeper."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    limits = "--replies", 4, "--pages", PAGES
    with Server(tmp_path_factory.mktemp("chat"), "chat.py", *limits) as server:
        yield server


@pytest.fixture(scope="module")
def greedy(server):
    """The text of the model's own `generate`, and the counts of tokens in and out."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)

    @functools.cache
    def generate(text, limit, system=None):
        messages = [{"role": "system", "content": system}] * bool(system) + said(text)
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        length = prompt["input_ids"].numel()
        reply = model.generate(**prompt, max_new_tokens=limit, do_sample=False)[0, length:]
        return tokenizer.decode(reply, skip_special_tokens=True), length, len(reply)

    return generate


def said(text):
    return [{"role": "user", "content": text}]


def usage(server):
    (only,) = server.http.get("/usage").json()
    return only


def streaming(server, text, **fields):
    return server.http.stream("POST", PATH, json={"messages": said(text), "stream": True, **fields})


def ask(server, text, **options):
    """The text of a streamed reply, and why it ended."""
    with server.openai() as client:
        chunks = client.chat.completions.create(
            model=NAME, messages=said(text), stream=True, **options
        )
        choices = [chunk.choices[0] for chunk in chunks]
    return "".join(choice.delta.content or "" for choice in choices), choices[-1].finish_reason


def test_concurrent_streams_equal_greedy_generation(server, greedy, threads):
    texts = ["Repeat this exactly: 🌊🌊 東京 🌊🌊", "The tide came in. " * 25 + "What came in?"]
    expected = [greedy(text, 16) for text in texts]
    assert not expected[0][0].isascii() and expected[1][1] > 128

    def counted(text):
        with server.openai() as client:
            *chunks, last = client.chat.completions.create(
                model=NAME,
                messages=said(text),
                max_tokens=16,
                stream=True,
                stream_options={"include_usage": True},
            )
        assert len(chunks) > 4
        reply = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        return reply, last.usage.prompt_tokens, last.usage.completion_tokens

    assert list(threads.map(counted, texts)) == expected
    until(lambda: usage(server)["replies"] == 0)


def test_replies_that_join_and_leave_share_steps_and_get_what_they_get_alone(server, threads):
    ways = [
        {"temperature": 1, "seed": 1, "max_tokens": 6},
        {"temperature": 1, "seed": 2, "max_tokens": 12},
        {"top_p": 0.9, "seed": 3, "max_tokens": 9},
    ]

    def sample(way):
        return ask(server, "Invent a name, and say why.", **way)[0]

    alone = list(map(sample, ways))
    assert not alone[1].startswith(alone[0])
    before = usage(server)["steps"]
    with streaming(server, LONG_REPLY):
        until(lambda: usage(server)["steps"] > before + 1)
        before = usage(server)["steps"]
        assert list(threads.map(sample, ways)) == alone
        assert usage(server)["steps"] - before < 6 + 12 + 9
    until(lambda: usage(server)["replies"] == 0)


@pytest.mark.parametrize(
    ("temperature", "top_p", "kept"), [(1, 1, 4), (2, 1, 4), (1, 0.7, 2), (2, 0.7, 3), (1, 0, 1)]
)
def test_samples_have_the_chances_that_were_asked_for(monkeypatch, temperature, top_p, kept):
    from examples import smollm

    logits, count = torch.tensor([0.5, 0.3, 0.15, 0.05], device=smollm.DEVICE).log(), 20_000
    monkeypatch.setattr(smollm, "noise", smollm.gumbel_windows(4), raising=False)
    tokens = smollm.sample(
        logits.repeat(count, 1), [temperature] * count, [top_p] * count, range(0, 4 * count, 4)
    )
    expected = [*(logits[:kept] / temperature).softmax(0).tolist(), *[0] * (4 - kept)]
    assert (tokens.bincount(minlength=4) / count).tolist() == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [
        ("tal of Fr", "The capi", "stop"),
        (["France", "of Fra"], "The capital ", "stop"),
        (["capital city", " is Rome"], "The capital of France is", "length"),
    ],
    ids=["across tokens", "the first of two", "begun and not finished"],
)
def test_a_stop_ends_the_reply_and_is_not_sent(server, stop, text, reason):
    assert ask(server, "What is the capital of France?", stop=stop, max_tokens=5) == (text, reason)


def test_what_the_openai_client_sends(server, greedy):
    parts = [{"type": "text", "text": text} for text in ("Hello!", "Who are you?")]
    nulls = "stop", "seed", "temperature", "top_p", "logit_bias", "tools", "stream_options"
    with server.openai() as client:
        messages = [{"role": "developer", "content": "You are a pirate."}, *said(parts)]
        create = functools.partial(
            client.chat.completions.create, model=NAME, n=1, frequency_penalty=0, logprobs=False
        )
        reply = create(messages=messages, max_tokens=8, **dict.fromkeys(nulls)).choices[0].message
        assert reply.content == greedy("Hello!\nWho are you?", 8, "You are a pirate.")[0]
        again = create(messages=[*messages, reply.model_dump(), *said("Why?")], max_tokens=1)
    assert again.usage.completion_tokens == 1


@pytest.mark.parametrize(("limit", "reason"), [(3, "length"), (40, "stop")])
def test_a_whole_reply(server, greedy, limit, reason):
    text = "What is the capital of France?"
    with server.openai() as client:
        reply = client.chat.completions.create(model=NAME, messages=said(text), max_tokens=limit)
    assert reply.choices[0].message.content == greedy(text, limit)[0]
    assert reply.choices[0].finish_reason == reason


@pytest.mark.parametrize("text", [LONG_REPLY, "word " * 7000], ids=["replying", "reading"])
def test_a_disconnect_stops_generation_and_frees_the_cache(server, text):
    before = usage(server)["steps"]
    with streaming(server, text):
        until(lambda: usage(server)["steps"] > before + 1)
        running = usage(server)
    assert running["replies"] == 1 and running["free_pages"] < PAGES
    until(lambda: usage(server)["free_pages"] == PAGES)
    assert usage(server)["steps"] < running["steps"] + 10
    assert "Traceback" not in server.log


def test_so_does_giving_up_on_a_whole_reply(server):
    with pytest.raises(pytest.importorskip("httpx").ReadTimeout):
        server.http.post(PATH, json={"messages": said(LONG_REPLY)}, timeout=0.3)
    running = usage(server)
    until(lambda: usage(server)["replies"] == 0)
    assert usage(server)["steps"] < running["steps"] + 10
    assert "Traceback" not in server.log


@pytest.mark.parametrize(("count", "limit"), [(4, None), (1, 8100)], ids=["replies", "pages"])
def test_a_full_worker_is_429(server, count, limit):
    question = {"messages": said("Hello"), "max_tokens": 1}
    with ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(streaming(server, LONG_REPLY, max_tokens=limit))
        assert refusal(server.http.post(PATH, json=question))[0] == 429
    until(lambda: usage(server)["replies"] == 0)
    assert server.http.post(PATH, json=question).status_code == 200


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"messages": []}, 400, "$.messages"),
        ({"messages": [{"role": "user"}]}, 400, "`content`"),
        ({"messages": said("word " * 9000)}, 400, "context holds 8192"),
        ({"messages": said("word " * 60_000)}, 413, "limit"),
        ({"max_tokens": 10**30}, 400, "context holds 8192"),
        ({"max_tokens": 0}, 400, "$.max_tokens"),
        ({"temperature": -1}, 400, "$.temperature"),
        ({"top_p": 1.5}, 400, "$.top_p"),
        ({"n": 2}, 400, "$.n"),
        ({"stop": [""]}, 400, "$.stop[0]"),
        ({"logprobs": True}, 400, "$.logprobs"),
        ({"presence_penalty": 1}, 400, "$.presence_penalty"),
        ({"tools": [{}]}, 400, "unknown field `tools`"),
        ({"messages": said([{"type": "image_url"}])}, 400, "'image_url'"),
    ],
)
def test_a_bad_request_is_told_why(server, fields, status, cause):
    question = {"messages": said("Hello"), "stream": True, **fields}
    got, message = refusal(server.http.post(PATH, json=question))
    assert got == status and cause in message


def test_a_lost_worker_ends_the_stream_with_an_error(server):
    with server.openai() as client:
        chunks = client.chat.completions.create(model=NAME, messages=said(LONG_REPLY), stream=True)
        next(chunks)
        os.kill(server.pool()["pids"][0], signal.SIGKILL)
        with pytest.raises(pytest.importorskip("openai").APIError, match="worker was lost"):
            list(chunks)
