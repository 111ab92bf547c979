import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from replies import scripted

SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "name": name, "parameters": SCHEMA} for name in ("weather", "map")]
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Pisa"}}</tool_call>'


def create(server, script, **fields):
    return server.openai.responses.create(model="m", extra_body=scripted(server, script), **fields)


def events_of(response):
    events = []
    for block in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def test_the_stream_has_openais_events_and_adds_up_to_the_whole_reply(agent_server):
    body = {"model": "m", "input": "hi", "tools": TOOLS} | scripted(agent_server, f"<think>Hm.</think>Wait.{CALL}")
    whole = Response.model_validate(agent_server.http.post("/v1/responses", json=body).json())
    raw = events_of(agent_server.http.post("/v1/responses", json=body | {"stream": True}))
    events = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(raw)

    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    deltas = [
        [event.delta for event in events if event.type.endswith(".delta") and event.output_index == index]
        for index in range(3)
    ]
    assert list(map("".join, deltas)) == ["Hm.", "Wait.", '{"city": "Pisa"}']
    assert len(deltas[2]) > 1
    for response in whole, events[-1].response:
        thought, message, call = response.output
        assert (thought.content[0].text, message.content[0].text) == ("Hm.", "Wait.")
        assert (call.name, call.arguments) == ("weather", '{"city": "Pisa"}')
        assert response.usage.output_tokens_details.reasoning_tokens == len(
            agent_server._executor.tokenizer.encode("<think>Hm.</think>")
        )


def test_a_conversation_is_the_same_however_it_is_sent(agent_server):
    question = {"role": "user", "content": [{"type": "input_text", "text": "hi"}]}
    first = create(agent_server, f"Wait.{CALL}", input=[question], tools=TOOLS, instructions="Forget this.")
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "rain"}
    ways = [
        {"input": [result], "previous_response_id": first.id},
        {"input": [question, *first.output, result]},
        {"input": [question, *({"type": "item_reference", "id": item.id} for item in first.output), result]},
    ]
    call = {"function": {"name": "weather", "arguments": '{"city": "Pisa"}'}}
    messages = [
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "content": "rain"},
    ]
    chat = agent_server.chat(messages, temperature=0, max_tokens=6).json()
    for way in ways:
        reply = agent_server.openai.responses.create(model="m", temperature=0, max_output_tokens=6, **way)
        assert reply.usage.input_tokens == chat["usage"]["prompt_tokens"]
        assert reply.output_text == chat["choices"][0]["message"]["content"]
        assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_the_store_is_bounded_and_a_response_outlives_those_before_it(agent_server):
    responses = agent_server.openai.responses
    first = create(agent_server, "a", input="one")
    second = create(agent_server, "b", input="two", previous_response_id=first.id)
    responses.delete(first.id)
    assert responses.retrieve(second.id) == second
    third = create(agent_server, "c", input="", previous_response_id=second.id)
    assert third.usage.input_tokens > second.usage.input_tokens > first.usage.input_tokens

    unstored = create(agent_server, "d", input="x", store=False)
    too_large = create(agent_server, "e", input="x", metadata={"a": "b" * 20_000})
    assert (third.store, unstored.store, too_large.store) == (True, False, False)
    create(agent_server, "f", input="x", metadata={"a": "b" * 18_000})
    for gone in first, second, unstored, too_large:
        with pytest.raises(openai.BadRequestError, match="max_stored_bytes") as raised:
            create(agent_server, "g", input="x", previous_response_id=gone.id)
        assert raised.value.code == "previous_response_not_found"
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)


def test_a_stored_response_is_not_streamed(agent_server):
    stored = create(agent_server, "Hello.", input="hi")
    assert agent_server.openai.responses.retrieve(stored.id, stream=False).output_text == "Hello."
    with pytest.raises(openai.BadRequestError, match="read whole"):
        agent_server.openai.responses.retrieve(stored.id, stream=True)


def test_formats_and_tool_choices_are_enforced(agent_server):
    text = {"format": {"type": "json_schema", "name": "n", "schema": {"const": {"a": 1}}, "strict": True}}
    assert json.loads(create(agent_server, '{"a":2}', input="hi", text=text).output_text) == {"a": 1}
    only_map = {"type": "function", "name": "map"}
    for choice in only_map, {"type": "allowed_tools", "mode": "required", "tools": [only_map]}:
        (call,) = create(
            agent_server, "", input="hi", tools=TOOLS, tool_choice=choice, parallel_tool_calls=False
        ).output
        assert (call.name, json.loads(call.arguments)) == ("map", {"city": "Oslo"})
    assert create(agent_server, CALL, input="hi", tools=TOOLS, tool_choice="none").output_text == CALL


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]}, "text only"),
        ({"input": [{"type": "computer_call_output"}]}, "computer_call_output"),
        ({"input": []}, "empty"),
        ({"background": True}, "background"),
        ({"conversation": "c"}, "conversation"),
        ({"include": ["message.output_text.logprobs"]}, "no logprobs"),
    ],
)
def test_what_cannot_be_done_is_refused(agent_server, fields, cause):
    response = agent_server.http.post("/v1/responses", json={"model": "m", "input": "hi", "stream": True} | fields)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True)


def test_a_failure_ends_the_stream_with_an_event(agent_server):
    agent_server.service.args.logits_processors["broken"] = lambda *_: 1 / 0
    body = {"model": "m", "input": "hi", "max_tokens": 4, "stream": True, "logits_processors": ["broken"]}
    messages_body = {"messages": [{"role": "user", "content": body.pop("input")}], **body}
    assert events_of(agent_server.http.post("/v1/messages", json=messages_body))[-1]["error"]["type"] == "api_error"
    del body["max_tokens"]
    last = events_of(agent_server.http.post("/v1/responses", json=body | {"input": "hi"}))[-1]
    assert (last["type"], "ZeroDivisionError" in last["response"]["error"]["message"]) == ("response.failed", True)
