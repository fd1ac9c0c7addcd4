import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from aiotensor._telemetry import otel as telemetry
from aiotensor._telemetry.metrics import METRICS
from tests.observe.support import APPS, environment


@pytest.fixture(scope="module")
def facts(shop):
    script = [sys.executable, APPS / "traced_client.py", shop.address]
    done = subprocess.run(script, env=environment(), capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def children(facts, parent):
    return [span for span in facts["spans"] if span["parent"] == parent["id"]]


def scene(facts, name):
    [root] = [span for span in facts["spans"] if span["name"] == name]
    return root


def chain(facts, name):
    """The spans under a scene, each the only child of the one before."""
    spans = [scene(facts, name)]
    while below := children(facts, spans[-1]):
        assert len(below) == 1
        spans += below
    assert len({span["trace"] for span in spans}) == 1
    return spans[1:]


def outcomes(facts, name):
    return [
        (span["kind"], span["status"], span["attributes"]["rpc.status_code"])
        for span in chain(facts, name)
    ]


def test_nothing_is_imported_or_recorded_until_a_provider_is_set(facts):
    assert not facts["imported unasked"]
    assert not facts["recording with no provider"]


@pytest.mark.parametrize("api", ["opentelemetry.trace", "opentelemetry.metrics"])
def test_an_api_that_hides_its_provider_elsewhere_is_recorded(api, monkeypatch):
    recording = SimpleNamespace(Recorder=lambda: "a recorder")
    monkeypatch.setattr("aiotensor._telemetry.spans", recording, raising=False)
    monkeypatch.setattr(telemetry, "modules", {api: SimpleNamespace()})
    monkeypatch.setattr(telemetry, "_recorder", None)
    assert telemetry.recorder() == "a recorder"


def test_the_trace_and_baggage_cross_an_untraced_pool_into_the_handlers_thread(facts):
    assert [(span["kind"], span["name"]) for span in chain(facts, "call")] == [
        ("CLIENT", "in_thread"),
        ("SERVER", "in_thread"),
        ("INTERNAL", "inside"),
    ]
    assert facts["baggage"] == "ada"


def test_a_traced_relay_adds_its_spans_to_the_callers_trace(facts):
    kinds = [span["kind"] for span in chain(facts, "relay")]
    assert kinds == ["CLIENT", "SERVER", "CLIENT", "SERVER"]
    assert not chain(facts, "serving")


@pytest.mark.parametrize(
    ("name", "status", "code"),
    [
        ("blocking", "UNSET", "OK"),
        ("stream", "UNSET", "OK"),
        ("error", "ERROR", "ERROR"),
        ("refused", "ERROR", "ERROR"),
        ("stream error", "ERROR", "ERROR"),
        ("cancelled", "UNSET", "CANCELLED"),
        ("stream left", "UNSET", "CANCELLED"),
    ],
)
def test_both_ends_show_the_outcome(facts, name, status, code):
    assert outcomes(facts, name) == [("CLIENT", status, code), ("SERVER", status, code)]


def test_an_error_is_on_the_spans_with_its_type_and_message(facts):
    for span in chain(facts, "error"):
        assert span["attributes"]["error.type"] == "KeyError"
        assert "sold out" in span["events"][0]["exception.message"]


def test_attributes_are_those_of_the_stable_conventions(facts):
    conventions = pytest.importorskip("opentelemetry.semconv.attributes.rpc_attributes")
    stable = {value for name, value in vars(conventions).items() if name.startswith("RPC_")}
    used = {key for span in facts["spans"] for key in span["attributes"] if key.startswith("rpc.")}
    assert used == stable & used and len(used) == 4


def test_an_unknown_name_is_only_the_original_method(facts):
    for span in chain(facts, "refused"):
        attributes = span["attributes"]
        assert (span["name"], attributes["rpc.method"]) == ("aiotensor", "_OTHER")
        assert attributes["rpc.method_original"] == "nothing"
    assert not any("rpc.method_original" in span["attributes"] for span in chain(facts, "error"))
    # The first was cancelled, so its caller never learnt that the name was wrong.
    for call in children(facts, scene(facts, "made up")):
        [relayed] = children(facts, call)
        for span in relayed, *children(facts, relayed):
            assert span["attributes"]["rpc.method"] == "_OTHER"


def test_a_deadline_and_a_call_that_never_left(facts):
    client, server = outcomes(facts, "deadline")
    assert client == ("CLIENT", "ERROR", "DEADLINE_EXCEEDED")
    assert server[2] in ("DEADLINE_EXCEEDED", "CANCELLED")  # Whichever it learns first.
    [unsent] = chain(facts, "unsent")
    assert unsent["attributes"]["error.type"] == "PeerLost"


def test_a_remote_object_is_traced_but_its_release_and_describe_are_not(facts):
    calls = children(facts, scene(facts, "object"))
    assert [span["name"] for span in calls] == ["Basket", "add"]
    assert [[span["name"] for span in children(facts, call)] for call in calls] == [
        ["Basket"],
        ["add"],
    ]
    assert not {"ping", "describe"} & {span["name"] for span in facts["spans"]}


def test_a_batch_links_to_each_of_its_callers(facts):
    served = [children(facts, call)[0]["id"] for call in children(facts, scene(facts, "batch"))]
    batches = [span for span in facts["spans"] if span["name"] == "batch double"]
    [batch] = [span for span in batches if served[0] in span["links"]]
    assert sorted(batch["links"]) == sorted(served)
    assert (batch["attributes"]["aiotensor.batch.size"], batch["parent"]) == (4, None)


def test_tracing_an_error_does_not_count_as_seeing_it(facts):
    [message] = facts["unseen"]
    assert "never retrieved" in message


def test_every_figure_and_each_calls_duration_is_a_metric(facts):
    metrics = facts["metrics"]
    assert {f"aiotensor.{name}" for name in METRICS} <= metrics.keys()
    assert metrics["aiotensor.inline_bytes"][0]["value"] > 0
    calls = {
        (point["rpc.method"], point["rpc.status_code"]): point["count"]
        for point in metrics["rpc.client.call.duration"]
    }
    assert (calls["double", "OK"], calls["fail", "ERROR"], calls["wait", "CANCELLED"]) == (4, 2, 1)
    assert calls["_OTHER", "ERROR"] and ("nothing", "ERROR") not in calls
    served = {point["rpc.method"]: point["count"] for point in metrics["rpc.server.call.duration"]}
    assert served.keys() == {"echo", "_OTHER"} and served["echo"] == 1
