"""Agents' clients, each at its defaults, in a streamed tool loop against the real server with speculation on.

The model is SmolLM2-135M under real templates of other families. A logits processor scripts its words.
"""

import asyncio
import json
from dataclasses import replace
from importlib.metadata import distribution

import pytest

from serving import serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the weather in Paris for the next 2 days?"
ANSWER = "In Paris there is heavy rain for the next 2 days."
CALLS = {
    "qwen3": '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris", "days": 2}}\n</tool_call>',
    "qwen3_coder": (
        "<tool_call>\n<function=weather>\n<parameter=city>\nParis\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
        "</function>\n</tool_call>"
    ),
}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city", "days"],
}
FUNCTION = {"name": "weather", "description": "Returns the weather."}

EVENT_LOOP = asyncio.Runner()  # one for all tests, since openai-agents keeps its connections


def weather(city: str, days: int) -> str:
    """Returns the weather."""
    assert isinstance(days, int)
    return f"heavy rain in {city} x {days}"


class Script:
    """A logits processor that calls the tool, and answers only once the prompt holds that call and its result."""

    def __init__(self, tokenizer, call):
        self.tokenizer = tokenizer
        self.call = call
        self.turns = {}  # by request: the prompt's length, and the reply's tokens

    def __call__(self, request_id, logits, token_ids, *_):
        (tokens,) = token_ids
        if request_id not in self.turns:
            prompt = self.tokenizer.decode(tokens)
            has_result = self.call in prompt and weather("Paris", 2) in prompt
            reply = self.tokenizer.encode(ANSWER if has_result else self.call)
            self.turns[request_id] = len(tokens), [*reply, self.tokenizer.eos_token_id]
        prompt_length, reply = self.turns[request_id]
        for token in reply[len(tokens) - prompt_length :][:1]:
            logits[..., token] += 100

    def usage(self):
        """Returns the prompts' tokens and the replies', over all turns."""
        return sum(length for length, _ in self.turns.values()), sum(len(reply) for _, reply in self.turns.values())


@pytest.fixture(scope="module", params=CALLS)
def server(request):
    template = distribution("trl").locate_file(f"trl/chat_templates/{request.param}.jinja").read_text()
    speculation = {"decoding_type": "SA", "max_draft_len": 8}
    with serving(MODEL, {"chat_template": template, "api_key": "k"}, speculative_config=speculation) as own:
        own.call = CALLS[request.param]
        yield own


@pytest.fixture
def script(server, monkeypatch):
    """No client names a logits processor at its defaults, so this one is added on the way into the executor."""
    executor = server._executor
    own = Script(executor.tokenizer, server.call)
    enqueue = executor.enqueue_requests

    def enqueue_scripted(requests, listeners):
        (request,) = requests
        params = request.sampling_params.model_copy(update={"logits_processor": own})
        return enqueue([replace(request, sampling_params=params)], listeners)

    monkeypatch.setattr(executor, "enqueue_requests", enqueue_scripted)
    for vendor, url in ("OPENAI", f"{server.url}/v1"), ("ANTHROPIC", server.url):
        monkeypatch.setenv(f"{vendor}_BASE_URL", url)
        monkeypatch.setenv(f"{vendor}_API_KEY", "k")
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # traces would go to OpenAI
    return own


# Each of these runs the loop, and returns the streamed answer, and the input and output tokens that the client counted.


def openai_chat():
    import openai

    client = openai.OpenAI()
    tools = [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}]
    messages = [{"role": "user", "content": QUESTION}]
    usages = []
    for _ in range(2):
        options = {"include_usage": True}
        with client.chat.completions.stream(
            model="m", messages=messages, tools=tools, stream_options=options
        ) as stream:
            text = "".join(event.delta for event in stream if event.type == "content.delta")
            reply = stream.get_final_completion()
        usages.append(reply.usage)
        messages.append(reply.choices[0].message)
        for call in reply.choices[0].message.tool_calls or ():
            result = weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return text, sum(usage.prompt_tokens for usage in usages), sum(usage.completion_tokens for usage in usages)


def openai_responses():
    import openai

    client = openai.OpenAI()
    tools = [{"type": "function", "parameters": SCHEMA, **FUNCTION}]
    turn = {"input": QUESTION}
    usages = []
    for _ in range(2):
        with client.responses.stream(model="m", tools=tools, **turn) as stream:
            text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
            reply = stream.get_final_response()
        usages.append(reply.usage)
        results = [
            {"type": "function_call_output", "call_id": item.call_id, "output": weather(**json.loads(item.arguments))}
            for item in reply.output
            if item.type == "function_call"
        ]
        turn = {"input": results, "previous_response_id": reply.id}
    return text, sum(usage.input_tokens for usage in usages), sum(usage.output_tokens for usage in usages)


def anthropic_tool_runner():
    import anthropic

    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model="m",
        max_tokens=200,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[anthropic.beta_tool(weather)],
        stream=True,
        max_iterations=2,
    )
    usages = []
    for stream in runner:
        text = "".join(stream.text_stream)
        usages.append(stream.get_final_message().usage)
    num_input_tokens = sum(usage.input_tokens + usage.cache_read_input_tokens for usage in usages)
    return text, num_input_tokens, sum(usage.output_tokens for usage in usages)


def openai_agents():
    import agents

    async def run():
        agent = agents.Agent(name="Forecaster", instructions="Be brief.", tools=[agents.function_tool(weather)])
        result = agents.Runner.run_streamed(agent, QUESTION, max_turns=2)
        events = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
        text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        assert result.final_output == text
        return text, result.context_wrapper.usage.input_tokens, result.context_wrapper.usage.output_tokens

    return EVENT_LOOP.run(run())


def pydantic_ai():
    from pydantic_ai import Agent

    async def run():
        async with Agent("openai:m", tools=[weather]).run_stream(QUESTION) as result:
            text = "".join([delta async for delta in result.stream_text(delta=True)])
            return text, result.usage.input_tokens, result.usage.output_tokens

    return EVENT_LOOP.run(run())


def langchain():
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    # For any address but OpenAI's, LangChain asks for a stream's usage only when it is told to.
    agent = create_agent(ChatOpenAI(model="m", stream_usage=True), tools=[weather])
    stream = agent.stream({"messages": [("user", QUESTION)]}, {"recursion_limit": 5}, stream_mode="messages")
    pieces = [piece for piece, origin in stream if origin["langgraph_node"] == "model"]
    usage = sum(pieces[1:], pieces[0]).usage_metadata
    return "".join(piece.content for piece in pieces), usage["input_tokens"], usage["output_tokens"]


@pytest.mark.parametrize(
    "client", [openai_chat, openai_responses, anthropic_tool_runner, openai_agents, pydantic_ai, langchain]
)
def test_a_streamed_tool_loop_reaches_its_answer(server, script, client):
    accepted_before = accepted_drafts(server)
    text, *usage = client()
    assert (text, len(script.turns), tuple(usage)) == (ANSWER, 2, script.usage())
    assert accepted_drafts(server) > accepted_before


def accepted_drafts(server):
    lines = server.service.metrics.prometheus_text().decode().splitlines()
    return sum(
        float(line.split()[-1]) for line in lines if line.startswith("vllm:spec_decode_num_accepted_tokens_total")
    )
