import anthropic
import pytest

from replies import scripted

SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
TOOLS = [{"name": "weather", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}]
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Pisa"}}</tool_call>'
USER = {"role": "user", "content": "hi"}


def client_of(server, api_key="none"):
    http_client = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, api_key=api_key, max_retries=0, http_client=http_client)


@pytest.fixture(scope="module")
def client(agent_server):
    with client_of(agent_server) as own:
        yield own


@pytest.fixture
def both_ways(agent_server, client):
    def ask(text, **fields):
        fields = {"model": "m", "messages": [USER], "max_tokens": 120, **fields}
        fields["extra_body"] = scripted(agent_server, text) | {"seed": 0}
        whole = anthropic.types.Message.model_validate(client.messages.create(**fields).to_dict())
        with client.messages.stream(**fields) as stream:
            streamed = stream.get_final_message()
        blocks = [
            [block.model_dump(exclude={"id"}, exclude_none=True) for block in each.content]
            for each in (whole, streamed)
        ]
        assert blocks[0] == blocks[1]
        assert (whole.stop_reason, whole.usage.output_tokens) == (streamed.stop_reason, streamed.usage.output_tokens)
        return streamed

    return ask


def test_a_reply_has_blocks_that_can_be_sent_back(agent_server, client, both_ways):
    reply = both_ways(f"<think>Hm.</think>Wait.{CALL}", tools=TOOLS)
    thought, text, use = reply.content
    assert (thought.thinking, text.text, use.input, reply.stop_reason) == ("Hm.", "Wait.", {"city": "Pisa"}, "tool_use")

    result = {
        "type": "tool_result",
        "tool_use_id": use.id,
        "content": [{"type": "text", "text": "no"}],
        "is_error": True,
    }
    history = [
        USER,
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": [result, {"type": "text", "text": "Go on."}]},
    ]
    ask = {"model": "m", "messages": history, "system": [{"type": "text", "text": "Rule."}]}
    call = {"function": {"name": "weather", "arguments": '{"city": "Pisa"}'}}
    as_chat = [
        {"role": "system", "content": "Rule."},
        USER,
        {"role": "assistant", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "content": "Error: no"},
        {"role": "user", "content": "Go on."},
    ]
    chat = agent_server.chat(as_chat, temperature=0, max_tokens=6).json()
    answer = client.messages.create(**ask, max_tokens=6, extra_body={"temperature": 0})
    assert (answer.content[0].text, answer.stop_reason) == (chat["choices"][0]["message"]["content"], "max_tokens")
    assert answer.usage.cache_read_input_tokens > 0
    num_read = answer.usage.input_tokens + answer.usage.cache_read_input_tokens
    assert num_read == client.messages.count_tokens(**ask).input_tokens == chat["usage"]["prompt_tokens"]


def test_the_options_of_a_reply(agent_server, client, both_ways):
    stopped = both_ways("one two", stop_sequences=["two"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one ", "stop_sequence", "two")
    assert both_ways("done").stop_reason == "end_turn"
    cut = both_ways("<think>123456", thinking={"type": "enabled", "budget_tokens": 3}, max_tokens=20)
    assert cut.content[0].thinking == "123"
    for choice in {"type": "tool", "name": "weather"}, {"type": "any", "disable_parallel_tool_use": True}:
        assert [block.input for block in both_ways("", tools=TOOLS, tool_choice=choice).content] == [{"city": "Oslo"}]
    output_config = {"format": {"type": "json_schema", "schema": {"const": 7}}}
    assert both_ways("8", output_config=output_config).content[0].text == "7"

    begun = [USER, {"role": "assistant", "content": "It is"}]
    expected = agent_server._executor.tokenizer.encode("[user] hi\n[assistant] It is")
    assert client.messages.count_tokens(model="m", messages=begun).input_tokens == len(expected)


def test_errors_have_anthropics_shape(make_server):
    server = make_server({"api_key": "k"}, max_seq_len=64)
    image = {"type": "image", "source": {"type": "url", "url": "x"}}
    for api_key, content, status, kind, cause in [
        ("wrong", "hi", 401, "authentication_error", "x-api-key"),
        ("k", [image], 400, "invalid_request_error", "text only; remove the image"),
        ("k", "x" * 70, 400, "invalid_request_error", "prompt is too long: "),
    ]:
        with client_of(server, api_key) as client, pytest.raises(anthropic.APIStatusError, match=cause) as raised:
            client.messages.create(model="m", max_tokens=1, messages=[{"role": "user", "content": content}])
        error = raised.value
        assert (error.status_code, error.body["type"], error.body["error"]["type"]) == (status, "error", kind)
