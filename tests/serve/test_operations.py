"""What an operator sees: the request log, request ids, metrics and live totals."""

import json
import logging
import math
import re
from datetime import datetime
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from spec_exec.serve import tokenizing

from probes import price_steps
from serving import chunks, raw_request, serving, wait_until
from tiny_models import self_drafting

SECRET = "hunter2"
GREEDY = {"temperature": 0, "ignore_eos": True}
SCRAPER = "application/openmetrics-text;version=1.0.0;q=0.5,text/plain;version=0.0.4;q=0.3,*/*;q=0.2"


@pytest.fixture(scope="module")
def server(chat_model):
    with serving(chat_model, {"log_format": "json"}, speculative_config=self_drafting(3, chat_model)) as server:
        yield server


@pytest.fixture
def line_for(caplog):
    """Returns the log's line for a request id, once it has been written."""
    caplog.set_level(logging.INFO, "spec_exec.requests")

    def line_for(request_id):
        wait_until(lambda: any(request_id in line for line in caplog.messages))
        (line,) = [line for line in caplog.messages if request_id in line]
        assert SECRET not in line
        return line

    return line_for


def samples(server):
    families = text_string_to_metric_families(server.http.get("/metrics", headers={"Accept": SCRAPER}).text)
    return {(each.name, each.labels.get("reason")): each.value for family in families for each in family.samples}


@pytest.mark.parametrize("stream", [False, True])
def test_a_served_request_is_logged_with_its_figures(server, line_for, stream):
    reply = server.complete([1, 2, 3], max_tokens=9, n=2, temperature=1, ignore_eos=True, stream=stream)
    record = json.loads(line_for(reply.headers["x-request-id"]))
    assert datetime.fromisoformat(record.pop("time")).tzinfo is not None
    assert 0 <= record.pop("first_token_seconds") <= record.pop("seconds")
    assert record == {
        "version": 1,
        "id": reply.headers["x-request-id"],
        "method": "POST",
        "path": "/v1/completions",
        "status": 200,
        "prompt_tokens": 3,
        "output_tokens": 18,
        "accept_length": 4,
        "finish": "length",
    }


@pytest.mark.parametrize(
    ("fields", "status", "reason", "field"),
    [
        ({"temperature": SECRET}, 400, "invalid_request", "temperature"),
        ({"top_p": 7}, 400, "invalid_request", "top_p"),
        ({"my_secret": SECRET}, 400, "invalid_request", None),
        ({"logits_processors": [SECRET]}, 400, "invalid_request", "logits_processors"),
        ({"n": 129}, 400, "max_choices", None),
        ({"prompt": SECRET * 999}, 400, "context_length_exceeded", None),
        ({"user": SECRET * 700_000}, 413, "max_body_bytes", None),
        ({"stream": True, "bad_token_ids": list(range(300))}, 200, "invalid_request", None),
    ],
)
def test_a_refusal_is_logged_and_counted_by_its_reason(server, line_for, fields, status, reason, field):
    count = samples(server).get(("trtllm_request_refusals_total", reason), 0)
    reply = server.complete(**{"prompt": SECRET} | fields)
    record = json.loads(line_for(reply.headers["x-request-id"]))
    assert (record["status"], record["reason"], record.get("field")) == (status, reason, field)
    assert samples(server)["trtllm_request_refusals_total", reason] == count + 1


def test_an_unforeseen_error_has_an_id_and_a_line(server, line_for, monkeypatch):
    monkeypatch.setattr(tokenizing, "detokenize", lambda *_: 1 / 0)
    reply = server.http.post("/detokenize", json={"tokens": []}, headers={"Connection": "close"})
    record = json.loads(line_for(reply.headers["x-request-id"]))
    assert (reply.status_code, record["status"], record["reason"]) == (500, 500, "internal_error")


def test_a_stream_that_its_client_leaves_is_logged_as_cancelled(server, line_for):
    with raw_request(server, {"model": "m", "prompt": "a", "stream": True, "n": 64, "ignore_eos": True}) as connection:
        request_id = re.search(r"req_\w+", connection.recv(4096).decode())[0]
    assert json.loads(line_for(request_id))["finish"] == "cancelled"


def test_a_clients_id_is_kept_only_if_it_is_safe(server):
    assert server.http.get("/health", headers={"X-Request-Id": "trace-7"}).headers["x-request-id"] == "trace-7"
    for unsafe in "a status=200", "x" * 129, '"':
        assert server.http.get("/health", headers={"X-Request-Id": unsafe}).headers["x-request-id"].startswith("req_")


def test_a_path_cannot_forge_a_line_and_polls_are_not_logged(make_server, line_for, caplog):
    server = make_server()
    server.http.get("/health", headers={"X-Request-Id": "poll"})
    server.http.get(f"/a%0Ab%20status=200%1B?key={SECRET}", headers={"X-Request-Id": "odd"})
    expected = r'\S+ id=odd method=GET path="/a\\nb status=200\\u001b" status=404 seconds=[\d.]+ reason=not_found'
    assert re.fullmatch(expected, line_for("odd"))
    assert "poll" not in caplog.text


@pytest.mark.parametrize("accept", ["*/*", "application/json, text/plain, */*"])
def test_only_a_scraper_gets_prometheus_text_from_metrics(server, accept):
    assert server.http.get("/metrics", headers={"Accept": accept}).json() == []
    assert math.isnan(samples(server)["trtllm_spec_decode_speedup", None])  # there is no planner


def test_the_manual_lists_every_metric(server):
    text = server.http.get("/prometheus/metrics").text
    names = {name for name in re.findall(r"^# TYPE (\S+)", text, re.MULTILINE) if not name.endswith("_created")}
    manual = (Path(__file__).parents[2] / "docs" / "operations.md").read_text()
    assert set(re.findall(r"^\| `((?:trtllm_|vllm:)\w+)`", manual, re.MULTILINE)) == names


def test_live_totals_and_chunks_say_which_tokens_were_drafts(server):
    before = server.http.get("/stats").json()
    stream = chunks(server.complete([1, 2], max_tokens=9, stream=True, return_token_ids=True, **GREEDY))
    choices = [chunk["choices"][0] for chunk in stream]
    assert [(len(each["token_ids"]), each["num_accepted_drafts"]) for each in choices] == [(1, 0), (4, 3), (4, 3)]
    assert all(0 <= each["accepted_text_length"] <= len(each["text"]) for each in choices)

    wait_until(lambda: server.http.get("/stats").json()["generated_tokens"] == before["generated_tokens"] + 9)
    after = server.http.get("/stats").json()
    assert after["decoding_rounds"] == before["decoding_rounds"] + 2
    assert sum(after["accepted_by_position"]) == sum(before["accepted_by_position"]) + 6


def test_preemptions_are_counted(make_server):
    server = make_server(kv_cache_config={"max_tokens": 128}, max_seq_len=128)
    assert samples(server)["trtllm_num_preemptions_total", None] == 0
    assert server.complete([[1], [2], [3]], max_tokens=100, **GREEDY).status_code == 200
    assert samples(server)["trtllm_num_preemptions_total", None] >= 1


def test_the_speed_up_is_that_of_a_machine_with_known_costs(make_server, chat_model):
    """A plain step takes 20 ms, each further row 1 ms, and drafting 5 ms."""
    server = make_server(speculative_config=self_drafting(3, chat_model, adaptive=True))
    seconds = []

    def price(report):
        verifying = 0.019 + 0.001 * sum(entry.num_rows for entry in report.entries)
        drafting = 0.005 * any(entry.num_drafts for entry in report.entries)
        seconds.append(verifying + drafting)
        return verifying, drafting

    price_steps(server, price)
    server.complete([1], max_tokens=400, max_draft_len=0, **GREEDY)
    assert math.isnan(samples(server)["trtllm_spec_decode_speedup", None])  # nothing has tried to speculate yet

    before = samples(server)
    seconds.clear()
    server.complete([2], max_tokens=400, **GREEDY)
    true_speed_up = 400 * 0.020 / sum(seconds)
    after = samples(server)
    plain, taken = (
        after[name, None] - before[name, None]
        for name in ("trtllm_spec_decode_plain_seconds_total", "trtllm_spec_decode_seconds_total")
    )
    assert true_speed_up > 2
    assert after["trtllm_spec_decode_speedup", None] == pytest.approx(true_speed_up, rel=0.1)
    assert plain / taken == pytest.approx(true_speed_up, rel=0.1)
