"""One server for all tests. The last ones kill its worker, and then end it."""

import json
import os
import signal
import socket
from urllib.parse import urlsplit

import pytest
import torch

from tests.examples.support import PATIENCE, Server, exists, refusal, until

pytestmark = [pytest.mark.hub, pytest.mark.timeout(PATIENCE)]

NAME = "sentence-transformers/all-MiniLM-L6-v2"
PATH = "/v1/embeddings"
TEXTS = ["A cat.", "Où est-il ? 🚉", "東京", "a [PAD] b", "line\r\nbreak\0", "word " * 254, " "]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("gateway"), "gateway.py", "--timeout", 4) as server:
        yield server


@pytest.fixture(scope="module")
def direct(server):
    """The model card's recipe, one text at a time: the vector, and the count of tokens."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME)

    @torch.inference_mode()
    def embed(text):
        tokens = tokenizer(text, truncation=True, max_length=256, return_tensors="pt")
        mean = model(**tokens).last_hidden_state[0].mean(0)
        return (mean / mean.norm()).tolist(), tokens["input_ids"].numel()

    return embed


def close_to(vector):
    return pytest.approx(vector, abs=1e-4)


def sent(server, body, length=None):
    """A connection on which a request has been written."""
    url = urlsplit(server.url)
    connection = socket.create_connection((url.hostname, url.port), timeout=30)
    head = f"POST {PATH} HTTP/1.1\r\nhost: test\r\ncontent-length: {length or len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_a_list_matches_the_model(server, direct, options):
    vectors, counts = zip(*map(direct, TEXTS), strict=True)
    with server.openai() as client:
        reply = client.embeddings.create(model=NAME, input=TEXTS, **options)
    assert [row.index for row in reply.data] == list(range(len(TEXTS)))
    assert [row.embedding for row in reply.data] == list(map(close_to, vectors))
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(counts)


def test_concurrent_clients_get_their_own_vectors(server, direct, threads):
    texts = [f"{n} green bottles" + " and more" * (n % 5) for n in range(32)]
    with server.openai() as client:

        def ask(text):
            return client.embeddings.create(model="all-minilm-l6-v2", input=text).data[0].embedding

        assert list(threads.map(ask, texts)) == [close_to(direct(text)[0]) for text in texts]


def test_a_long_text_is_cut_only_on_request(server, direct):
    long = "The tide came in again. " * 60
    with server.openai() as client:
        with pytest.raises(Exception, match="input 1 has 362 tokens") as raised:
            client.embeddings.create(model=NAME, input=["short", long])
        reply = client.embeddings.create(model=NAME, input=long, extra_body={"truncate": True})
    assert type(raised.value).__name__ == "BadRequestError"
    assert reply.data[0].embedding == close_to(direct(long)[0])
    assert reply.usage.total_tokens == 256


def test_a_byte_order_mark_is_passed_over(server, direct):
    reply = server.http.post(PATH, content='{"input": "café"}\r\n'.encode("utf-8-sig"))
    assert reply.json()["data"][0]["embedding"] == close_to(direct("café")[0])


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "empty"),
        (b'{"input": "a', 400, "truncated"),
        (b'{"input": "\xff"}', 400, "UTF-8"),
        (b'{"input": "\\ud800 and more"}', 400, "not JSON"),
        pytest.param(b'{"input": ' + b"[" * 100_000, 400, "$.input[0]", id="deep"),
        ([], 400, "Expected `object`"),
        ({}, 400, "missing required field `input`"),
        ({"input": ""}, 400, "length >= 1"),
        ({"input": []}, 400, "length >= 1"),
        ({"input": ["a", 7]}, 400, "$.input[1]"),
        ({"input": ["a"] * 2049}, 400, "length <= 2048"),
        ({"input": "a" * 40_000}, 400, "length <= 32768"),
        ({"input": "a", "encoding_format": "hex"}, 400, "$.encoding_format"),
        ({"input": "a", "dimensions": 64}, 400, "384"),
        ({"input": "a", "colour": 1}, 400, "unknown field `colour`"),
        ({"input": "a", "model": "other"}, 404, NAME),
    ],
)
def test_a_bad_request_is_told_why(server, body, status, cause):
    content = body if isinstance(body, bytes) else json.dumps(body)
    got, message = refusal(server.http.post(PATH, content=content))
    assert got == status and cause in message


def test_an_oversized_body_is_refused(server):
    chunks = (b" " * 65_536 for _ in range(65))
    status, message = refusal(server.http.post(PATH, content=chunks))
    assert status == 413 and "4,194,304 bytes" in message
    with sent(server, b"", length=1 << 40) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_wrong_path_or_method(server):
    assert refusal(server.http.post("/embeddings")) == (404, "Not Found")
    assert refusal(server.http.get(PATH)) == (405, "Method Not Allowed")


def test_a_client_that_hangs_up_cancels_its_calls(server):
    with sent(server, b'{"inp', length=100):
        pass
    with server.paused():
        with sent(server, b'{"input": ["a", "b"]}'):
            until(lambda: server.pool()["workers_busy"])
            assert not server.pool()["workers_stuck"]
        # A silent worker counts as stuck once a call is given up. This is before the deadline.
        until(lambda: server.pool()["workers_stuck"], seconds=3)
    until(lambda: not server.pool()["workers_busy"])
    assert "Traceback" not in server.log


def test_a_full_queue_is_429(server):
    body = json.dumps({"input": ["a few more words than one"] * 2048}).encode()
    with server.paused():
        ahead = [sent(server, body) for _ in range(2)]
        until(lambda: server.pool()["workers_busy"])
        last = [sent(server, body) for _ in range(2)]
        assert server.http.get("/health").status_code == 200
    try:
        head = last[-1].recv(4096)
    finally:
        for connection in ahead + last:
            connection.close()
    assert head.startswith(b"HTTP/1.1 429") and b"retry-after" in head
    assert server.http.post(PATH, json={"input": "a"}).status_code == 200


def test_a_deadline_is_504(server):
    with server.paused():
        status, message = refusal(server.http.post(PATH, json={"input": "a"}))
    assert status == 504 and "in time" in message


def test_a_lost_worker_is_503_until_it_is_replaced(server, direct, threads):
    with server.paused() as (pid,):
        reply = threads.submit(server.http.post, PATH, json={"input": "a"})
        until(lambda: server.pool()["workers_busy"])
        os.kill(pid, signal.SIGKILL)
    status, message = refusal(reply.result())
    assert status == 503 and "lost" in message
    assert server.http.get("/health").status_code == 503
    until(lambda: server.http.get("/health").status_code == 200)
    again = server.http.post(PATH, json={"input": "a"})
    assert again.json()["data"][0]["embedding"] == close_to(direct("a")[0])


def test_sigterm_drains(server, direct, threads):
    with server.paused() as (pid,):
        reply = threads.submit(server.http.post, PATH, json={"input": "last"})
        until(lambda: server.pool()["workers_busy"])
        server.process.terminate()
        until(lambda: "Waiting for connections to close" in server.log)
        with pytest.raises(ConnectionRefusedError):
            sent(server, b"{}")
    assert reply.result().json()["data"][0]["embedding"] == close_to(direct("last")[0])
    server.process.wait(30)
    assert not exists(pid)
    assert "shutdown complete" in server.log and "Traceback" not in server.log
