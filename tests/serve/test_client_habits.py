import openai
import pytest

from spec_exec.chat.notices import notice_once

from replies import scripted
from serving import chunks

USER = {"role": "user", "content": "the tea"}
GREEDY = {"temperature": 0, "max_tokens": 5}


def test_a_client_that_adds_up_the_chunks_gets_the_usage(agent_server):
    streamed = chunks(agent_server.chat([USER], **GREEDY, stream=True, stream_options={"include_usage": True}))
    total = sum(chunk["usage"]["total_tokens"] for chunk in streamed if chunk["usage"])
    assert total == agent_server.chat([USER], **GREEDY).json()["usage"]["total_tokens"]


def test_hints_change_nothing_and_are_logged_once(agent_server, caplog):
    notice_once.cache_clear()
    part = {"type": "text", "text": "the tea", "cache_control": {"type": "ephemeral"}}
    hints = {"verbosity": "low", "modalities": ["text"], "prompt_cache_retention": "24h", "reasoning_effort": "low"}
    plain = agent_server.chat([USER], **GREEDY).json()["choices"][0]["message"]
    for _ in range(2):
        hinted = agent_server.chat([USER | {"content": [part]}], **GREEDY, **hints, store=True)
        assert hinted.json()["choices"][0]["message"] == plain
    names = "cache_control", "verbosity", "modalities", "prompt_cache_*", "reasoning effort", "store"
    assert [caplog.text.count(name) for name in names] == [1] * len(names)
    assert agent_server.chat([USER], modalities=["text", "audio"]).status_code == 400


@pytest.mark.parametrize("excess", [0, 100_000])
def test_overflow_has_openais_code_and_wording(agent_server, excess):
    limit = agent_server._executor.args.max_seq_len
    text = "x" * (limit + excess)
    client = agent_server.openai
    for create, fields in [
        (client.completions.create, {"prompt": text}),
        (client.chat.completions.create, {"messages": [USER | {"content": text}]}),
        (client.responses.create, {"input": text}),
    ]:
        with pytest.raises(openai.BadRequestError, match=f"maximum context length is {limit} tokens") as raised:
            create(model="m", stream=True, **fields)
        assert (raised.value.code, raised.value.response.json()["code"]) == ("context_length_exceeded", 400)


def test_token_ids_agree_with_the_tokenizer_on_every_route(agent_server):
    tokenizer = agent_server._executor.tokenizer
    post = agent_server.http.post
    begun = [USER, {"role": "assistant", "content": "é"}]
    prompt = tokenizer.encode("[user] the tea\n[assistant] é")
    output = [*tokenizer.encode("寿司"), tokenizer.eos_token_id]
    assert post("/tokenize", json={"messages": begun, "continue_final_message": True}).json()["tokens"] == prompt
    text = post("/detokenize", json={"tokens": prompt}).json()["prompt"]
    assert post("/tokenize", json={"prompt": text}).json()["tokens"] == prompt

    fields = scripted(agent_server, "寿司") | {"return_token_ids": True}
    whole = agent_server.chat(begun, continue_final_message=True, **fields).json()
    assert (whole["prompt_token_ids"], whole["choices"][0]["token_ids"]) == (prompt, output)
    choices = [chunk["choices"][0] for chunk in chunks(agent_server.complete(text, stream=True, **fields))]
    assert [choice.get("prompt_token_ids") for choice in choices] == [prompt] + [None] * (len(choices) - 1)
    assert [token for choice in choices for token in choice["token_ids"]] == output

    for route, body in (
        ("/detokenize", {"tokens": [-1]}),
        ("/tokenize", {}),
        ("/tokenize", {"prompt": "a", "tools": []}),
    ):
        assert post(route, json=body).status_code == 400


def test_priority_reaches_the_executor(agent_server):
    assert agent_server.chat([USER], **GREEDY, priority=1).status_code == 200
    assert "from 0 to 1" in agent_server.chat([USER], **GREEDY, priority=5).text


def test_structured_outputs_and_structural_tags(agent_server):
    def text(**fields):
        return agent_server.chat([USER], **scripted(agent_server, "7"), **fields).json()["choices"][0]["message"][
            "content"
        ]

    assert text(structured_outputs={"regex": "x{3}"}) == "xxx"
    assert text(structured_outputs={"json": '{"const": 5}'}) == "5"
    assert text(response_format={"type": "structural_tag", "format": {"type": "const_string", "value": "ab"}}) == "ab"
    assert "one of json" in agent_server.chat([USER], structured_outputs={"regex": "a", "choice": ["a"]}).text


def test_the_small_routes(agent_server):
    assert agent_server.http.head("/health").status_code == 200
    assert agent_server.openai.models.retrieve("tiny-chat") == agent_server.openai.models.list().data[0]
    with pytest.raises(openai.NotFoundError, match="tiny-chat"):
        agent_server.openai.models.retrieve("some/other")


def test_only_the_named_origins_may_call_and_a_preflight_needs_no_key(agent_server, make_server):
    def allowed(server, origin):
        headers = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "x-api-key",
        }
        return server.http.options("/v1/messages", headers=headers).headers.get("access-control-allow-origin")

    assert allowed(agent_server, "https://app.example") == "https://app.example"
    assert allowed(agent_server, "https://other.example") is None
    assert allowed(make_server({"api_key": "k", "allowed_origins": ["*"]}), "https://other.example") == "*"
    assert allowed(make_server(), "https://app.example") is None


@pytest.mark.parametrize(
    ("route", "field", "advice"),
    [
        ("responses", "max_tokens", "use max_output_tokens"),
        ("messages", "max_completion_tokens", "use max_tokens"),
        ("completions", "max_new_tokens", "use max_tokens"),
        ("responses", "add_special_tokens", "remove it"),
    ],
)
def test_another_apis_field_is_not_taken_for_a_typo(agent_server, route, field, advice):
    reply = agent_server.http.post(f"/v1/{route}", json={"model": "m", field: 1})
    assert reply.json()["error"]["message"].endswith(advice)


def test_a_web_page_may_read_the_headers_that_clients_use(agent_server):
    reply = agent_server.http.get("/version", headers={"Origin": "https://app.example"})
    assert reply.headers["access-control-expose-headers"] == "X-Request-Id, Request-Id, Retry-After"
