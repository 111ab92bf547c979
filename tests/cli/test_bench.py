import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from spec_exec.bench import remote
from spec_exec.bench.contender import Reply
from spec_exec.bench.machine import Bandwidth
from spec_exec.cli.variants import parse_variant
from spec_exec.kernels import walks

from serving import serving
from tiny_models import DATA, TARGET, copy_model, self_drafting, with_chat_template


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    """Returns the exit code, the tables, and the results by (contender, concurrency)."""
    monkeypatch.setattr(Bandwidth, "fits", lambda: False)  # it takes seconds
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    def bench(*args):
        code, out, _ = cli("bench", *args, "--json", tmp_path / "report.json")
        report = json.loads((tmp_path / "report.json").read_text())
        assert report["format_version"] == 1
        return code, out, {(result["contender"], result["concurrency"]): result for result in report["results"]}

    return bench


def test_a_sweep_in_this_process(run, tmp_path):
    (tmp_path / "options.json").write_text(
        json.dumps({"speculative_config": self_drafting(3, adaptive=True)}, default=str)
    )
    load = "--input-len", 100, "--output-len", 13, "--prefix-hit", 0.7, "--num-prompts", 4, "--concurrency", "1,4"
    code, out, results = run(
        TARGET, "--config", tmp_path / "options.json", "--fixed", 2, "--control", *load, "--plot", tmp_path / "a.svg"
    )
    names = ["plain", "plain again", "speculative", "fixed 2"]
    assert (code, list(results)) == (0, [(name, clients) for clients in (1, 4) for name in names])
    for result in results.values():
        assert (result["output_tokens"], result["cached_tokens"], result["identical"]) == (4 * 13, 4 * 64, 4)
    assert results["fixed 2", 4]["acceptance_by_position"] == [1, 1]
    assert (results["fixed 2", 1]["tokens_per_step"], results["plain", 1]["tokens_per_step"]) == (3, 1)
    assert all(words in out for words in ("Concurrency 4", "TTFT", "4 of 4", "peak memory", "torch 2."))
    assert "fixed 2" in (tmp_path / "a.svg").read_text()
    facts = json.loads((tmp_path / "report.json").read_text())["contenders"]["fixed 2"]
    assert [facts[key] for key in ("most_drafts", "adaptive", "lookup_joins")] == [2, False, False]


def test_plain_decoding_does_not_pay_for_a_drafter_that_never_rests(run):
    _, out, results = run(TARGET, "--draft", DATA / "eagle3-original", "--input-len", 9, "--output-len", 9)
    assert results["plain", 1]["draftless_steps"] == {}
    assert "for 2 copies of the model" in out


def test_it_notices_other_tokens(run, random_model, tmp_path, monkeypatch):
    monkeypatch.setattr(walks, "count_matches", lambda drafts, tokens, num_drafts: num_drafts.clamp(min=0))
    (tmp_path / "sa.yaml").write_text("speculative_config: {decoding_type: SA, adaptive: false}")
    _, _, results = run(random_model, "--config", tmp_path / "sa.yaml", "--num-prompts", 2)
    assert results["speculative", 1]["identical"] == 0


def test_a_server_gives_the_figures_of_the_same_model_in_this_process(run, random_model, tmp_path):
    model = with_chat_template(copy_model(random_model, tmp_path / "chat"))
    with serving(model, speculative_config=self_drafting(3, model)) as server:
        arguments = "--url", f"ours={server.url}/v1", "--plain-body", '{"max_draft_len": 0}', "--output-len", 9
        code, _, results = run(model, *arguments, "--num-prompts", 3, "--temperature", 0.8)
    local, plain, drafted = (results[name, 1] for name in ("plain", "ours plain", "ours"))
    assert (code, plain["identical"], drafted["identical"], drafted["cached_tokens"]) == (0, 3, 3, 0)
    assert (drafted["prompt_tokens"], drafted["output_tokens"]) == (local["prompt_tokens"], local["output_tokens"])
    assert (plain["tokens_per_step"], drafted["accept_length"]) == (1, 4)


class Unreliable(BaseHTTPRequestHandler):
    """Answers with the next of its server's `replies`."""

    def do_GET(self):
        self.answer(200, '{"data": [{"id": "m"}]}')

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(*next(self.server.replies))

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def test_failures_and_short_answers_are_reported(run):
    last = {
        "choices": [{"text": "a", "finish_reason": "length"}],
        "usage": {"prompt_tokens": 1, "completion_tokens": 1},
    }
    short = 200, f"data: {json.dumps(last)}\r\n\r\ndata: [DONE]\r\n\r\n"
    with ThreadingHTTPServer(("127.0.0.1", 0), Unreliable) as server:
        server.replies = iter([short, short, (503, "busy"), (200, 'data: {"choices": []}\n\n'), (200, "data: {\n\n")])
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        code, out, results = run("--url", f"x=http://me:secret@127.0.0.1:{server.server_port}", "--num-prompts", 4)
        server.shutdown()
    assert (code, results["x", 1]["failed"], results["x", 1]["truncated"]) == (1, 3, 1)
    assert "HTTP 503: busy" in out
    assert "secret" not in out


@pytest.mark.parametrize(
    ("delta", "text"),
    [
        ({"reasoning": "a"}, "a"),
        ({"reasoning": "a", "reasoning_content": "a"}, "a"),
        ({"tool_calls": [{"index": 0, "function": {"arguments": "{"}}]}, ""),
    ],
)
def test_a_thought_or_a_call_starts_the_clock_of_decoding(delta, text):
    reply = Reply(sent_at=0)
    remote._read_choice(reply, {"delta": {"role": "assistant", "content": ""}})
    assert reply.first_token_at is None
    remote._read_choice(reply, {"delta": delta})
    assert reply.first_token_at is not None
    assert reply.text == text


def test_a_server_that_is_not_there(cli):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
    assert "Start the server" in cli("bench", "--url", url)[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--rounds", "2"], "nothing to measure"),
        (["m", "--concurrency", "0"], "takes positive numbers"),
        (["m", "--concurrency", "20"], "20 clients need as many prompts, not 16"),
        (["m", "--num-prompts", "20"], "there are only 16"),
        (["m", "--prefix-hit", "0.5"], "only with --input-len"),
        (["m", "--input-len", "9", "--prefix-hit", "90"], "For 90%, write 0.9"),
        (["m", "--temperature", "-1"], "--temperature should be 0 or more"),
        (["m", "--fixed", "3"], "only with a drafter"),
        (["m", "--baseline", "speculative"], "no contender is called speculative. Choose from plain."),
        (["m", "--draft", "d", "--fixed", "2", "--baseline", "2"], "Choose from plain, speculative, fixed 2."),
        (["m", "--variant", "plain={dtype: float32}"], "the same name, plain"),
        ([TARGET, "--revision", "v2"], "has no revision v2"),
        (["m", "--api-key", "k"], "only with --url"),
        (["--url", "localhost:1"], "should be like"),
        (["m", "--json", "no/such/folder.json"], "Cannot write"),
        (["m", "--plot", "a.gif"], "should end in"),
        (["m", "--dataset", "absent.jsonl"], "Cannot read"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_loaded(cli, arguments, message):
    assert message in cli("bench", *arguments)[0]


def test_variants_race_in_turns_against_the_chosen_baseline(run, tmp_path):
    (tmp_path / "self.yaml").write_text("speculative_config: {speculative_model: self, adaptive: false}")
    (tmp_path / "prompts.txt").write_text("write a note : quito rosa bell friday six white")
    variants = (
        *("--variant", "int8={quantization: int8, speculative_config: {max_draft_len: 2}}"),
        *("--variant", "alone={quantization: int4, speculative_config: null}"),
    )
    load = "--dataset", tmp_path / "prompts.txt", "--output-len", 13
    code, _, results = run(TARGET, "--config", tmp_path / "self.yaml", *variants, "--baseline", "int8", *load)
    assert (code, [name for name, _ in results]) == (0, ["int8", "plain", "speculative", "alone"])
    assert [round(results[name, 1]["tokens_per_step"]) for name in ("int8", "speculative", "plain")] == [3, 6, 1]

    facts = json.loads((tmp_path / "report.json").read_text())["contenders"]
    formats = {name: (each["weights_format"], each.get("draft_format")) for name, each in facts.items()}
    assert formats == {
        "int8": ("int8", "int4"),
        "plain": ("bfloat16", None),
        "speculative": ("bfloat16", "int4"),
        "alone": ("int4", None),
    }


@pytest.mark.parametrize(
    ("changes", "revision"),
    [("{dtype: float32}", "v2"), ("{model: other}", None), ("{model: other, revision: v3}", "v3")],
)
def test_a_revision_stays_with_its_model(changes, revision):
    assert parse_variant(f"a={changes}", {"model": "m", "revision": "v2"}).options["revision"] == revision


@pytest.mark.usefixtures("no_weights_fetched")
@pytest.mark.parametrize(
    ("variant", "message"),
    [("int4", "takes NAME=YAML"), ("a=[", "takes NAME=YAML"), ("a={quantisation: int4}", "did you mean quantization")],
)
def test_a_bad_variant_is_refused_before_anything_loads(cli, variant, message):
    assert message in cli("bench", TARGET, "--variant", variant)[0]
