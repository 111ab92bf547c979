"""Load, bad clients and faults."""

import asyncio
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings, strategies

from spec_exec import LLM, ConfigError, SamplingParams

from probes import Gate, assert_all_pages_free, before_each_step, parts
from serving import chunks, raw_request, serve_command, serving, wait_until
from tiny_models import self_drafting

ENDLESS = {"model": "m", "prompt": "a", "ignore_eos": True, "max_tokens": 500}


def test_the_key_guards_all_but_health(make_server):
    server = make_server({"api_key": "sesame"})
    paths = (
        "/v1/models",
        "/health_generate",
        "/version",
        "/metrics",
        "/perf_metrics",
        "/prometheus/metrics",
        "/openapi.json",
    )
    assert {server.http.get(path).status_code for path in paths} | {server.complete("a").status_code} == {401}
    assert server.http.get("/health").status_code == 200
    with pytest.raises(openai.AuthenticationError):
        server.openai.models.list()
    assert server.openai.with_options(api_key=server.service.args.api_key).models.list().data


def test_size_and_nesting_are_limited(make_server):
    server = make_server({"max_body_bytes": 2000, "max_json_depth": 10})
    assert server.complete("a" * 2000).status_code == 413
    assert server.http.post("/v1/completions", content=iter([b" " * 500] * 5)).status_code == 413  # no declared length
    schema = {"const": 1}
    for _ in range(8):
        schema = {"items": schema}
    assert "--max_json_depth" in server.complete("a", response_format={"type": "json", "schema": schema}).text
    assert (
        server.complete(
            '\\"[' * 30, max_tokens=1, response_format={"type": "json", "schema": schema["items"]}
        ).status_code
        == 200
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_its_pages_within_two_steps(make_server, stream):
    server, steps = make_server(), []
    gate = Gate(server, at=3)
    before_each_step(server, lambda index, _: steps.append(index))
    with raw_request(server, ENDLESS | {"stream": stream, "n": 2}):
        assert gate.reached.wait(30)
    wait_until(lambda: server._executor._cancellations)
    gate.open()
    wait_until(lambda: server.service.num_admitted == 0)
    assert len(steps) <= 5
    assert_all_pages_free(server)


def test_a_stalled_reader_stalls_nobody(make_server):
    server = make_server()
    with raw_request(server, ENDLESS | {"stream": True, "n": 32, "logprobs": 20}, receive_buffer=1024):  # about 15 MB
        wait_until(lambda: server.service.num_admitted)
        assert server.complete("b", max_tokens=20).status_code == 200
        wait_until(lambda: server.service.num_admitted == 0)  # it has finished, unread
        assert_all_pages_free(server)
        assert server.http.get("/health_generate").status_code == 200


def test_a_huge_prompt_is_never_tokenised_whole(make_server, monkeypatch):
    server, lengths = make_server(), []
    tokenizer, huge = server._executor.tokenizer, "the tea and " * 200_000
    encode = tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **options: lengths.append(len(text)) or encode(text, **options)
    )
    assert all("resulted in more than" in ask(huge).text for ask in (server.complete, server.chat))
    cut, short = (
        server.complete(text, truncate_prompt_tokens=9, seed=0, max_tokens=9).json() for text in (huge, huge[:120])
    )
    assert cut["choices"][0]["text"] == short["choices"][0]["text"]
    assert max(lengths) < 20_000
    lengths.clear()
    server.complete([1], n=16, max_tokens=1, bad=["a"], prediction={"content": "b"})
    assert len(lengths) == 3  # once for all samples


def test_a_drain_that_runs_out_says_so(chat_model):
    with ThreadPoolExecutor(2) as pool, serving(chat_model, {"drain_timeout": 0}) as server:
        gate = Gate(server)
        whole, streamed = (pool.submit(server.complete, "a", stream=stream) for stream in (False, True))
        wait_until(lambda: server.service.num_admitted == 2)
        server.running.handle_exit(signal.SIGTERM, None)
        assert whole.result().status_code == chunks(streamed.result())[-1]["error"]["code"] == 503
        gate.open()


def test_a_broken_template_stops_the_start(make_server):
    with pytest.raises(ConfigError, match="--chat_template, line 1, is not valid Jinja"):
        make_server({"chat_template": "{% if %}"})


def test_ten_times_the_capacity(make_server):
    server = make_server({"max_queue_size": 4}, max_batch_size=4)
    gate = Gate(server)  # so no reply below can have waited for a step
    with ThreadPoolExecutor(80) as pool:
        replies = [pool.submit(server.complete, "a", max_tokens=10) for _ in range(80)]
        wait_until(lambda: sum(reply.done() for reply in replies) == 72)
        assert {
            (reply.result().status_code, reply.result().headers["retry-after"]) for reply in replies if reply.done()
        } == {(429, "1")}
        assert server.http.get("/health", timeout=1).status_code == 200
        gate.open()
        assert sum(reply.result().status_code == 200 for reply in replies) == 8
    assert server.complete("a", max_tokens=1).status_code == 200


def test_chats_without_max_tokens_share_a_small_pool(make_server):
    server, sizes = make_server(kv_cache_config={"max_tokens": 480}), []  # the model's context is 512
    gate = Gate(server)
    before_each_step(server, lambda _, batch: sizes.append(len(batch.entries)))
    with ThreadPoolExecutor(8) as pool:
        replies = [pool.submit(server.chat, "", stop=list("abcdefghij"), min_tokens=8) for _ in range(8)]
        wait_until(lambda: server._executor.status().num_waiting == 8)
        gate.open()
        assert {reply.result().status_code for reply in replies} == {200}
    assert max(sizes) == 8


def test_a_dead_executor(make_server):
    server = make_server(max_batch_size=1)
    gate = Gate(server, at=2)
    with ThreadPoolExecutor(2) as pool:
        streamed = pool.submit(server.complete, "a", stream=True, ignore_eos=True)
        assert gate.reached.wait(30)
        waiting = pool.submit(server.complete, "b")
        wait_until(lambda: server._executor._arrivals)
        parts(server).scheduler.schedule = lambda: 1 / 0
        gate.open()
        assert "The executor stopped" in chunks(streamed.result())[-1]["error"]["message"]
        assert waiting.result().status_code == 500
    statuses = [server.http.get("/health"), server.complete("a"), server.http.get("/health_generate")]
    assert [response.status_code for response in statuses] == [503, 503, 500]


def test_sigterm_lets_a_stream_finish(chat_model, tmp_path):
    with serve_command(tmp_path, chat_model, "--num-threads", 1) as server:
        stream = server.openai.completions.create(
            model="m", prompt="a", max_tokens=500, n=8, stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert [choice.finish_reason for chunk in stream for choice in chunk.choices if choice.finish_reason] == [
            "length"
        ] * 8
        assert server.process.wait(30) == 0
        log = server.log.read_text()
        assert "Traceback" not in log
        assert re.search(
            r"^Running .*: a context of 512 tokens; a KV cache of \d+ tokens \(.*B\); .* kernels; ", log, re.M
        )
        assert re.search(r"^20\S+ id=req_.* status=200 .* output_tokens=4000 ", log, re.M)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("examples", [20, pytest.param(2000, marks=pytest.mark.slow)])
def test_schemathesis_finds_no_server_error(make_server, chat_model, examples):
    speculation = self_drafting(3, chat_model)
    server = make_server(
        {"max_choices": 4, "allow_request_chat_template": True},
        max_seq_len=96,
        reasoning_parser="auto",
        speculative_config=speculation,
    )
    schema, statuses = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json()), []
    modes = schemathesis.GenerationMode

    @settings(
        max_examples=examples, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(
        case=strategies.one_of(
            [result.ok().as_strategy(mode) for result in schema.get_all_operations() for mode in modes]
        )
    )
    def check(case):
        statuses.append(
            case.call_and_validate(base_url=server.url, checks=[schemathesis.checks.not_a_server_error]).status_code
        )

    check()
    assert {200, 400} <= set(statuses)
    assert server.http.get("/health_generate").status_code == 200


def mixed_request(rng):
    params = {"max_tokens": rng.randint(1, 24), "seed": rng.getrandbits(32), "temperature": rng.choice([0, 1.0])}
    params |= rng.choice([{}, {"repetition_penalty": 1.3}, {"logprobs": 2}, {"stop": "e"}, {"max_draft_len": 0}])
    guided = rng.choice([{}] * 4 + [{"regex": "[a-z ]+"}])
    prompt = list(range(40))[: rng.choice([0, 40])] + rng.choices(range(280), k=rng.randint(1, 30))
    body = {"model": "m", "prompt": prompt, "stream": rng.random() < 0.5} | params
    return body | ({"response_format": {"type": "regex"} | guided} if guided else {}), params | {
        "guided_decoding": guided or None
    }


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("count", [200, pytest.param(2000, marks=pytest.mark.slow)])
def test_soak(make_server, chat_model, count):
    cache = {"max_tokens": 1024, "tokens_per_block": 8}
    server = make_server(
        speculative_config=self_drafting(3, chat_model, adaptive=True), kv_cache_config=cache, max_batch_size=32
    )
    rng, texts, memory = random.Random(0), {}, []
    requests = [(*mixed_request(rng), rng.random()) for _ in range(count)]

    async def client(http, queue):
        for index, (body, _, fate) in queue:
            if fate < 0.1:
                with raw_request(server, body | {"max_tokens": 400}):
                    await asyncio.sleep(fate)
            elif fate < 0.15:
                assert (await http.post("/v1/completions", json=body | {"prompt": [-1]})).status_code == 400
            else:
                response = await http.post("/v1/completions", json=body)
                replies = chunks(response) if body["stream"] else [response.json()]
                texts[index] = "".join(reply["choices"][0]["text"] for reply in replies)
            memory.append(psutil.Process().memory_info().rss)

    async def run():
        queue = enumerate(requests)
        async with httpx.AsyncClient(base_url=server.url, timeout=100, trust_env=False) as http:
            await asyncio.gather(*(client(http, queue) for _ in range(64)))

    asyncio.run(run())
    wait_until(lambda: server.service.num_admitted == 0)
    assert_all_pages_free(server)
    assert memory[-1] - memory[count // 2] < 20e6
    assert len(texts) > 0.8 * count
    with LLM(chat_model) as alone:
        for index, text in texts.items():
            body, params, _ = requests[index]
            assert alone.generate(body["prompt"], SamplingParams(**params)).outputs[0].text == text
