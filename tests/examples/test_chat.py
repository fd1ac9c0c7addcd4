"""One server for all tests. The last one kills its worker."""

import os
import signal

import pytest
import torch

from tests.examples.support import PATIENCE, Server, refusal, until

pytestmark = [pytest.mark.hub, pytest.mark.timeout(PATIENCE)]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATH = "/v1/chat/completions"
LONG_REPLY = "Write a long story about a lighthouse keeper."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("chat"), "chat.py", "--replies", 2) as server:
        yield server


@pytest.fixture(scope="module")
def greedy(server):
    """The text of the model's own `generate`, and the counts of tokens in and out."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)

    def generate(text, limit):
        prompt = tokenizer.apply_chat_template(
            said(text), add_generation_prompt=True, return_tensors="pt", return_dict=True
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


def streaming(server, text):
    return server.http.stream("POST", PATH, json={"messages": said(text), "stream": True})


def test_concurrent_streams_equal_greedy_generation(server, greedy, threads):
    texts = ["Repeat this exactly: 🌊🌊 東京 🌊🌊", "The tide came in. " * 25 + "What came in?"]
    expected = [greedy(text, 16) for text in texts]
    assert not expected[0][0].isascii() and expected[1][1] > 128

    def ask(text):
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

    assert list(threads.map(ask, texts)) == expected
    until(lambda: usage(server)["caches"] == 0)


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
    assert running["caches"] == 1
    until(lambda: usage(server)["caches"] == 0)
    assert usage(server)["steps"] < running["steps"] + 10
    assert "Traceback" not in server.log


def test_so_does_giving_up_on_a_whole_reply(server):
    with pytest.raises(pytest.importorskip("httpx").ReadTimeout):
        server.http.post(PATH, json={"messages": said(LONG_REPLY)}, timeout=0.3)
    running = usage(server)
    until(lambda: usage(server)["caches"] == 0)
    assert usage(server)["steps"] < running["steps"] + 10
    assert "Traceback" not in server.log


def test_too_many_replies_is_429(server):
    question = {"messages": said("Hello"), "max_tokens": 1}
    with streaming(server, LONG_REPLY), streaming(server, LONG_REPLY):
        assert refusal(server.http.post(PATH, json=question))[0] == 429
    until(lambda: usage(server)["caches"] == 0)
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
        ({"temperature": 0.7}, 400, "greedily"),
        ({"n": 2}, 400, "unknown field `n`"),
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
