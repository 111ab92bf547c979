"""One request must not harm another: limits, work that is done once and off the event loop, and clients that leave."""

import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from spec_exec import LLM, SamplingParams
from spec_exec.serve import encoding, parsing_route
from spec_exec.serve.encoding import EncodedArray, EncodedText, json_pieces

from serving import chunks, raw_request, serving, wait_until

LIMITS = {"max_json_objects": 50, "max_prompt_logprobs": 600, "max_counted_tokens": 520}
LARGE = {"model": "m", "prompt": "a", "max_tokens": 1, "user": "x" * 70_000}


@pytest.fixture(scope="module")
def server(chat_model):
    with serving(chat_model, LIMITS) as server:
        yield server


def user_says(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("path", "make_body", "limit", "message"),
    [
        ("/v1/chat/completions", lambda n: {"messages": user_says("") * n}, 48, "--max_json_objects"),
        ("/v1/completions", lambda n: {"prompt": "a", "model": "m" * n}, 1024, "model: String should have at most"),
        (
            "/v1/completions",
            lambda n: {"prompt": [[1] * n] * 2, "prompt_logprobs": 2, "n": 3},
            100,
            "--max_prompt_logprobs",
        ),
        ("/v1/completions", lambda n: {"prompt": [1] * n, "echo": True, "logprobs": 5}, 100, "--max_prompt_logprobs"),
        ("/tokenize", lambda n: {"prompt": "#" * n}, 520, "--max_counted_tokens"),
        ("/detokenize", lambda n: {"tokens": [1] * n}, 520, "--max_counted_tokens"),
    ],
)
def test_a_request_is_served_at_a_limit_and_refused_beyond_it(server, path, make_body, limit, message):
    defaults = {"model": "m", "max_tokens": 1} if path.startswith("/v1") else {}
    assert server.http.post(path, json=defaults | make_body(limit)).status_code == 200
    for size in limit + 1, 5 * limit:
        refusal = server.http.post(path, json=defaults | make_body(size))
        assert refusal.status_code == 400
        assert message in refusal.json()["message"]
    assert server.service.num_admitted == 0


def test_a_stored_item_cannot_be_multiplied(server):
    stored = server.openai.responses.create(model="m", input="a", max_output_tokens=16, temperature=0)
    reference = {"type": "item_reference", "id": stored.output[0].id}
    refusal = server.http.post("/v1/responses", json={"model": "m", "input": [reference] * 2})
    assert "refers to a stored item twice" in refusal.json()["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fields", [{"prompt_logprobs": 2}, {"echo": True, "logprobs": 2}])
def test_the_samples_of_a_prompt_share_its_formatting(server, monkeypatch, fields, stream):
    formatter, calls = server.service.logprob_formatter, []
    for name in "for_prompt", "for_completion":
        original = getattr(formatter, name)

        def counted(items, *others, original=original):
            calls.append((len(items), threading.current_thread().name))
            return original(items, *others)

        monkeypatch.setattr(formatter, name, counted)

    prompts = [[5] * 30, [6] * 40]
    reply = server.complete(prompts, n=8, max_tokens=1, temperature=1, stream=stream, **fields)
    choices = [chunk["choices"][0] for chunk in chunks(reply)] if stream else reply.json()["choices"]
    assert sorted(length for length, _ in calls if length > 1) == [30, 40]
    assert all(thread.startswith("asyncio") for _, thread in calls)  # the event loop's pool, and not the loop
    assert len(choices) == 16
    for choice in choices:
        scored = choice.get("prompt_logprobs") or choice["logprobs"]["top_logprobs"][:-1]
        assert len(scored) == len(prompts[choice["index"] // 8])


def test_a_long_echo_is_encoded_once_and_sent_in_pieces(server, monkeypatch):
    sizes = []
    monkeypatch.setattr(
        encoding, "to_json", lambda item, write=encoding.to_json: sizes.append(write(item)) or sizes[-1]
    )
    echo = 'é"\n' * 100_000
    messages = [*user_says("a"), {"role": "assistant", "content": echo}]
    reply = server.chat(messages, echo=True, n=8, max_tokens=1, temperature=1, truncate_prompt_tokens=4)
    assert sum(map(len, sizes)) < len(reply.content) / 7
    assert int(reply.headers["content-length"]) == len(reply.content)
    assert [choice["message"]["content"][: len(echo)] for choice in reply.json()["choices"]] == [echo] * 8


def test_pieces_join_into_what_json_would_write():
    numbers = list(range(600))
    plain = {"a": [{"text": 'x"\ud800y', "all": [*numbers, None], "none": []}, 1], "b": {"c": 2}}
    inner = {
        "text": EncodedText.of('x"\ud800') + EncodedText.of("y"),
        "all": EncodedArray.of(numbers) + EncodedArray.of([]) + EncodedArray.of([None]),
        "none": EncodedArray.of([]),
    }
    assert "".join(json_pieces({"a": [inner, 1], "b": {"c": 2}})) == json.dumps(plain, separators=(",", ":"))
    with pytest.raises(TypeError):
        json_pieces({"a": [object()]})


def test_a_large_body_holds_up_no_small_one_and_is_dropped_when_its_client_leaves(server, monkeypatch):
    parsing, may_go_on, parsed = threading.Event(), threading.Event(), []

    def held_parse(body, body_class, parse=parsing_route._parse):
        if len(body) > 70_000:
            parsed.append(body)
            parsing.set()
            may_go_on.wait(30)
        return parse(body, body_class)

    def num_left():
        return server.service.metrics.prometheus_text().count(b'reason="client_left"} 3.0')

    monkeypatch.setattr(parsing_route, "_parse", held_parse)
    num_generated = server._executor.status().totals.generated_tokens
    connections = [raw_request(server, LARGE)]
    assert parsing.wait(30)
    connections += [raw_request(server, LARGE) for _ in range(2)]
    for connection in connections:
        connection.close()
    assert server.http.get("/health").status_code == server.complete("a", max_tokens=2).status_code == 200
    may_go_on.set()
    wait_until(num_left)
    assert len(parsed) == 1
    wait_until(lambda: server._executor.status().totals.generated_tokens == num_generated + 2)
    assert server.service.num_admitted == 0


def test_a_half_sent_body_does_not_hold_the_drain(chat_model):
    with serving(chat_model) as server, ThreadPoolExecutor() as pool:
        host, port = server.address.split(":")
        with socket.create_connection((host, int(port)), timeout=30) as connection:
            connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 100\r\n\r\n{")
            wait_until(lambda: server.service._body_timeouts)
            server.running.handle_exit(signal.SIGTERM, None)
            assert pool.submit(connection.recv, 100).result().startswith(b"HTTP/1.1 503")
            wait_until(lambda: not server.running.server_state.connections)


@pytest.mark.parametrize(
    "body",
    [
        '{"model": "m", "prompt": "a", "\\ud800": 1}',
        '{"model": "m", "prompt": "a", "logit_bias": {"\\ud800": 1}}',
        '{"model": "m", "prompt": "a", "stream": true, "stream_options": {"\\udfff": 1}}',
        '{"model": "m", "prompt": "a", "response_format": {"type": "\\ud800"}}',
        '{"model": "m", "prompt": "a", "seed": 1' + "0" * 5000 + "}",
        '{"model": "m", "prompt": "a", "response_format": {"type": "json", "schema": {"maximum": 1e999}}}',
        '{"model": "m", "prompt": "a", "response_format": {"type": "json", "schema": {"maximum": Infinity}}}',
        ('{"a": "∀", "prompt": ' + "[" * 3000 + "]" * 3000 + ', "b": "∀"}').encode("utf-16"),
        b"\xff\xfe\xfd",
        "",
        "null",
    ],
    ids=range(11),
)
def test_odd_json_is_the_clients_fault(server, body):
    reply = server.http.post("/v1/completions", content=body, headers={"Content-Type": "application/json"})
    assert reply.status_code == 400


def test_wrong_values_are_not_listed_one_by_one(server):
    assert server.complete("a", stop=[1] * 50_000).json()["message"].startswith("stop: Input should be")
    assert "thousands of wrong" in server.complete("a", logit_bias=dict.fromkeys(range(5000), "x")).json()["message"]


def test_a_drain_that_runs_out_reaches_a_request_on_a_worker(chat_model, monkeypatch):
    parsing, may_go_on = threading.Event(), threading.Event()
    monkeypatch.setattr(parsing_route, "_parse", lambda *_: parsing.set() or may_go_on.wait(30))
    with ThreadPoolExecutor() as pool, serving(chat_model, {"drain_timeout": 0}) as server:
        reply = pool.submit(server.http.post, "/v1/completions", json=LARGE)
        assert parsing.wait(30)
        server.running.handle_exit(signal.SIGTERM, None)
        assert reply.result().status_code == 503
        may_go_on.set()


def test_every_form_of_an_earlier_turn_reaches_the_prompt(server):
    deep = '{"a":' + "[" * 100 + "]" * 100 + "}"
    for turn, expected in (
        ({"refusal": "never"}, "never"),
        ({"function_call": {"name": "legacy", "arguments": "{}"}}, "legacy"),
        ({"tool_calls": [{"function": {"name": "f", "arguments": deep}}]}, "unparsed_arguments"),
    ):
        messages = [*user_says("a"), {"role": "assistant"} | turn]
        reply = server.chat(messages, max_tokens=1, return_token_ids=True)
        prompt = server._executor.tokenizer.decode(reply.json()["prompt_token_ids"])
        assert expected in prompt
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "never"}]}
    assert server.http.post(
        "/v1/responses", json={"model": "m", "input": [refusal], "max_output_tokens": 16}
    ).is_success


def test_an_empty_template_is_refused(make_server):
    server = make_server({"allow_request_chat_template": True})
    assert "chat_template: is empty" in server.chat("a", chat_template=" \n").json()["message"]


@pytest.mark.parametrize("is_allowed", [False, True])
def test_a_message_spells_a_special_token_only_where_that_is_allowed(make_server, chat_model, is_allowed):
    server = make_server(allow_special_tokens_in_messages=is_allowed)
    messages = user_says("a<eos>b")
    prompt = server.chat(messages, max_tokens=1, return_token_ids=True).json()["prompt_token_ids"]
    tokenizer = server._executor.tokenizer
    assert (tokenizer.eos_token_id in prompt) == is_allowed
    assert tokenizer.decode(prompt) == "[user] a<eos>b\n[assistant] "

    assert server.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == prompt
    on_messages = server.http.post("/v1/messages", json={"model": "m", "messages": messages, "max_tokens": 1}).json()
    assert on_messages["usage"]["input_tokens"] + on_messages["usage"]["cache_read_input_tokens"] == len(prompt)
    with LLM(chat_model, allow_special_tokens_in_messages=is_allowed) as llm:
        assert llm.chat(messages, SamplingParams(max_tokens=1)).prompt_token_ids == prompt
