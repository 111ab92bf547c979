"""Several MPI ranks give the tokens and the drafts of one."""

import subprocess
import sys
import time
import uuid

import pytest
from gguf import GGMLQuantizationType

from spec_exec import LLM, ConfigError, SamplingParams

import mpi_jobs
from conformance import EVERY_MODE, MTP, TRACES, pair
from family_models import write_family
from gguf_files import write_gguf
from mpi_jobs import HOLD, LOOPBACK_TCP, MARK, altered_second_rank, launcher, standing_ranks
from probes import ids, parts, record_proposals
from random_drafters import write_dflash2
from rotation import orthogonal, rotate
from sparse_models import write_with_drafter
from tiny_models import PROMPTS, TARGET, byte_tokenizer, self_drafting, unplanned, write_model

PARAMS = [SamplingParams(max_tokens=40), SamplingParams(max_tokens=40, temperature=1.2, top_p=0.95, seed=7)] * 2
FLOAT32 = {"dtype": "float32", "max_batch_size": 4}
MODES = {name: pair(name) for name in TRACES} | {
    **{name: EVERY_MODE[name] for name in ("eagle3-tree", "mtp-vanilla", "mtp-tree")},
    "rejection": pair("dspark-deepspec", use_rejection_sampling=True),
    "draft-target": (TARGET, self_drafting()),
    "sa": (TARGET, {"decoding_type": "SA", "max_draft_len": 3}),
    "self": (TARGET, {"speculative_model": "self", "max_draft_len": 3}),
    "auto": (MTP, {"speculative_model": "auto"}),
}


@pytest.fixture(scope="module")
def two():
    with standing_ranks([*launcher(2), *HOLD]) as make:
        yield make


@pytest.fixture(scope="module")
def four():
    with standing_ranks([*launcher(4), *HOLD]) as make:
        yield make


def alone(model, **options):
    return LLM(model, num_threads=1, **unplanned(options))


def run(llm, params=PARAMS):
    """Tokens, and how often each number of drafts was accepted."""
    with llm:
        outputs = llm.generate(PROMPTS[: len(params)], params, use_tqdm=False)
    return ids(outputs), [output.outputs[0].speculative_decoding.acceptance_histogram for output in outputs]


def assert_as_on_one_rank(make, mode):
    target, speculation = MODES[mode]
    tokens, accepted = run(make(target, speculative_config=speculation, **FLOAT32))
    assert (tokens, accepted) == run(alone(target, speculative_config=speculation, **FLOAT32))
    assert any(sum(histogram[1:]) for histogram in accepted)


def test_dflash2_convolves_the_sum_over_ranks(two, tmp_path):
    options = {"speculative_config": {"speculative_model": write_dflash2(tmp_path / "d", sample_from_anchor=True)}}
    assert run(two(TARGET, **options, **FLOAT32)) == run(alone(TARGET, **options, **FLOAT32))


@pytest.mark.parametrize("mode", MODES)
def test_two_ranks_give_the_tokens_and_accept_lengths_of_one(two, mode):
    assert_as_on_one_rank(two, mode)


@pytest.mark.parametrize(
    "mode",
    [pytest.param(mode, marks=[pytest.mark.slow] * (mode not in ("dspark-deepspec", "mtp-tree"))) for mode in MODES],
)
def test_four_ranks_share_two_kv_heads(four, mode):
    assert_as_on_one_rank(four, mode)


@pytest.mark.parametrize("ranks", ["two", "four"])
@pytest.mark.parametrize(
    ("target", "speculation", "options"),
    [
        (*EVERY_MODE["eagle3-tree"], {"disable_overlap_scheduler": False}),
        (MTP, self_drafting(4, MTP, draft_quantization="int8"), {"quantization": "int8"}),
    ],
)
def test_speculation_changes_no_bit(request, ranks, target, speculation, options):
    """In 16 bits, under the planner, in chunks and with preemption."""
    make, scored = request.getfixturevalue(ranks), SamplingParams(max_tokens=20, logprobs=2, prompt_logprobs=1)
    tight = {"max_num_tokens": 19, "kv_cache_config": {"tokens_per_block": 4, "max_tokens": 96}}
    with (
        make(target, speculative_config=speculation | {"adaptive": True}, **options, **tight) as drafting,
        make(target, **options) as plain,
    ):
        ours, expected = (llm.generate(PROMPTS[:5], [scored, *PARAMS]) for llm in (drafting, plain))
    assert ids(ours) == ids(expected)
    assert ours[0].outputs[0].logprobs == expected[0].outputs[0].logprobs
    assert ours[0].outputs[0].prompt_logprobs == expected[0].outputs[0].prompt_logprobs
    assert sum(output.outputs[0].speculative_decoding.total_accepted_draft_tokens for output in ours) > 10


@pytest.mark.parametrize(("name", "decoding_type"), [("deepseek-v4", "DSpark"), ("glm-5.2", "MTP")])
@pytest.mark.parametrize(
    ("ranks", "sets"),
    [
        ("two", 1),
        ("four", 2),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("two", 2), ("four", 1), ("four", 4)]),
    ],
)
def test_sparse_attention_over_ranks_and_sets_of_experts(request, tmp_path, ranks, sets, name, decoding_type):
    speculation = write_with_drafter(tmp_path, name, decoding_type)
    byte_tokenizer().save_pretrained(tmp_path)
    options = FLOAT32 | {"speculative_config": speculation}
    make = request.getfixturevalue(ranks)
    assert run(make(tmp_path, moe_expert_parallel_size=sets, **options)) == run(alone(tmp_path, **options))


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4-moe", "gpt-oss"])
def test_two_ranks_keep_states_and_windows(two, tmp_path, name):
    write_family(tmp_path, name)
    options = FLOAT32 | {"speculative_config": self_drafting(3, tmp_path), "kv_cache_config": {"tokens_per_block": 4}}
    assert run(two(tmp_path, **options)) == run(alone(tmp_path, **options))


def test_two_ranks_speculate_on_a_file_of_mixed_formats(two, tmp_path):
    """As in Q4_K_M, the values and the down projection are finer. Each rank gets half of a block of `attn_output`."""

    def matrix_type(name, _):
        return GGMLQuantizationType.Q6_K if "attn_v" in name or "ffn_down" in name else GGMLQuantizationType.Q4_K

    folder = write_model(tmp_path / "floats", hidden_size=256, intermediate_size=512, tie_word_embeddings=True)
    path = write_gguf(folder, tmp_path / "model.gguf", matrix_type)
    tokens, accepted = run(two(path, speculative_config=self_drafting(3, path, draft_quantization="auto")))
    assert tokens == run(two(path))[0]
    assert all(histogram[-1] >= 9 for histogram in accepted)  # of 40 tokens, in steps of 4


def test_request_options_run_in_the_program_and_a_bad_one_harms_no_other(two):
    banned = []  # a closure, which could not be sent to a rank

    def ban(request_id, logits, *_):
        banned.append(logits.argmax())
        logits[..., banned[-1]] = -1e9

    params = [
        SamplingParams(max_tokens=12, logits_processor=ban),
        SamplingParams(max_tokens=12, repetition_penalty=2.0, prediction=[1, 2, 3]),
    ]
    with two(TARGET, speculative_config=self_drafting(), **FLOAT32) as llm:
        failing = llm.generate_async(PROMPTS[0], SamplingParams(logits_processor=lambda *_: 1 / 0))
        assert run(llm, params) == run(alone(TARGET, speculative_config=self_drafting(), **FLOAT32), params)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        failing.result()
    assert len(banned) >= 24


def test_a_refusal_leaves_the_ranks_usable_and_a_tokenizer_stays_in_the_program(two):
    class Own:
        eos_token_id, encode, decode = None, lambda *_, **__: PROMPTS[0], lambda *_, **__: ""

    with pytest.raises(ConfigError, match="max_seq_len"):
        two(TARGET, max_seq_len=9999)
    assert run(two(TARGET, tokenizer=Own(), **FLOAT32)) == run(alone(TARGET, tokenizer=Own(), **FLOAT32))


def test_a_rank_that_goes_its_own_way_follows_rank_0(tmp_path, caplog):
    """The second draws wrong tokens, and has little memory. The drafter's three heads cannot be shared."""
    astray = """
import torch
from spec_exec import host
from spec_exec.kernels.cpu import CpuKernels
def least_likely(self, scores, *_):
    return self.torch_call(lambda rows: rows.argmin(1), scores, shape=scores.shape[:1], dtype=torch.int64)
CpuKernels.gumbel_argmax = least_likely
host.available_memory = lambda: 2 * (260 << 20)
"""
    odd = write_model(tmp_path, tokenizer=False, vocab_size=256, num_attention_heads=3, num_key_value_heads=3)
    options = {"dtype": "float32", "speculative_config": {"speculative_model": odd, "max_draft_len": 3}}
    with standing_ranks(altered_second_rank(astray, *HOLD)) as make:
        llms = make(TARGET, **options), alone(TARGET, **options)
        pages, drafts = (
            [parts(llm).scheduler.pool.num_pages for llm in llms],
            [record_proposals(llm)[0] for llm in llms],
        )
        assert run(llms[0]) == run(llms[1])
    assert drafts[0] == drafts[1] != {}
    assert pages[0] < pages[1] / 4
    assert caplog.text.count("3 heads (3 for KV) do not divide among 2 ranks") == 1


def test_over_tcp_as_between_nodes_and_then_at_rest():
    mark = uuid.uuid4().hex
    with standing_ranks([*launcher(2), *HOLD], **LOOPBACK_TCP, **{MARK: mark}) as make, make(TARGET):
        assert_as_on_one_rank(make, "dspark-deepspec")
        first, second = ranks = mpi_jobs.ranks(mark)
        assert {each.raddr for each in first.net_connections("tcp")} & {
            each.laddr for each in second.net_connections("tcp") if each.laddr.ip == "127.0.0.1"
        }
        for rank in ranks:
            rank.cpu_percent()
        time.sleep(2)
        assert max(rank.cpu_percent() for rank in ranks) < 20


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["TorchGroup", "OrderedTorchGroup"])
def test_the_collectives_for_gpus_with_gloo_in_the_place_of_nccl(monkeypatch, kind):
    code = f"""
import torch
from spec_exec.distributed.collectives import {kind}
from spec_exec.distributed.world import World
group = {kind}.start(World(), "gloo")
own = torch.arange(6.0).view(2, 3) * (group.rank + 1)
parts, total = group.all_gather(own), own.clone()
group.all_reduce(total)
group.broadcast(own)
assert torch.equal(parts, torch.stack([own, 2 * own])) and torch.equal(total, 3 * own)
"""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("UCX_TLS", "self,sm")
    assert subprocess.call([mpi_jobs.MPIEXEC, "-n", "2", sys.executable, "-c", code], stdin=subprocess.DEVNULL) == 0


def test_a_rotated_target_keeps_its_drafters_accept_length(two, tmp_path):
    speculation, rotated = MODES["dspark-deepspec"][1], rotate(TARGET, tmp_path / "rotated", orthogonal(64))
    options = {"speculative_config": speculation | {"quarot": "original"}, **FLOAT32}
    tokens, accepted = run(two(rotated, **options))
    assert (tokens, accepted) == run(alone(rotated, **options))
    expected_tokens, expected = run(alone(TARGET, speculative_config=speculation, **FLOAT32))
    assert (tokens, sum(map(sum, accepted))) == (expected_tokens, pytest.approx(sum(map(sum, expected)), abs=1))
