"""The graph runner: its keys, its static buffers and its padding."""

from unittest.mock import Mock, patch

import pytest
import torch

from spec_exec import ConfigError, CudaGraphConfig, SamplingParams
from spec_exec.executor.runner import cuda_graphs, graph_cache
from spec_exec.executor.runner.inputs import GraphKey, padding_inputs
from spec_exec.modes.draft_target import LanguageModelDrafter

from conformance import EVERY_MODE
from gpu_stand_ins import ON_GPU, slow_without_a_gpu
from probes import after_each_step, assert_all_pages_free, before_each_step, ids, parts, runner_of
from tiny_models import PROMPTS, TARGET, self_drafting

K = 3
SMALL = {"max_batch_size": 4, "max_seq_len": 48, "max_num_tokens": 32, "kv_cache_config": {"tokens_per_block": 8}}
UNCAPTURED = {"cuda_graph_config": None, "disable_overlap_scheduler": True}
PARAMS = [
    SamplingParams(max_tokens=24, ignore_eos=True),
    SamplingParams(max_tokens=5, temperature=1.0, top_k=40, top_p=0.95, seed=1),
    SamplingParams(max_tokens=18, temperature=2.0, seed=2, max_draft_len=2, ignore_eos=True),
    SamplingParams(max_tokens=16, ignore_eos=True),
    SamplingParams(max_tokens=6, max_draft_len=0),
]
RELAXED = {"begin_thinking_phase_token": 252, "end_thinking_phase_token": 0, "relaxed_topk": 3, "relaxed_delta": 1}
MODES = {
    **{name: (target, speculation | {"max_draft_len": K}) for name, (target, speculation) in EVERY_MODE.items()},
    "eagle3-static": EVERY_MODE["eagle3-static"],
    "draft-target": (TARGET, self_drafting(K)),
    "sa": (TARGET, {"decoding_type": "SA", "max_draft_len": K}),
    "plain": (TARGET, None),
}
VARIED = {
    "dspark": {"use_rejection_sampling": True},
    "mtp": {"use_relaxed_acceptance_for_thinking": True, **RELAXED},
    "eagle3-tree": {"sa_config": {"threshold": 2}},
}


@pytest.fixture(autouse=True)
def quick_to_capture(monkeypatch):
    """Short runs then have steps on wider graphs, and on their own."""
    monkeypatch.setattr(graph_cache, "USES_BEFORE_CAPTURE", 2)


def speculation_stats(outputs):
    return [output.outputs[0].speculative_decoding.acceptance_histogram for output in outputs]


@pytest.mark.parametrize("mode", slow_without_a_gpu(MODES, quick=["dspark", "mtp"]))
@pytest.mark.sampled(2)
def test_a_graph_gives_the_tokens_and_the_drafts_of_the_function(make_llm, with_graphs, mode):
    target, speculation = MODES[mode]
    options = with_graphs | SMALL | {"speculative_config": speculation and speculation | VARIED.get(mode, {})}
    llm = make_llm(target, **options, cuda_graph_config={"batch_sizes": [2, 4]})
    outputs, expected = (each.generate(PROMPTS[:5], PARAMS) for each in (llm, make_llm(target, **options | UNCAPTURED)))
    assert ids(outputs) == ids(expected)
    assert speculation_stats(outputs) == speculation_stats(expected)
    status = llm._executor.status()
    assert status.captured_steps > 0
    assert status.uncaptured_steps.keys() <= {"catching_up"}


@pytest.mark.parametrize("mode", slow_without_a_gpu(MODES, quick=["pard", "eagle3-tree"]))
def test_the_tokens_are_plain_decodings_while_requests_join_finish_and_are_preempted(make_llm, with_graphs, mode):
    target, speculation = MODES[mode]
    tight = {"max_num_tokens": 40, "kv_cache_config": {"tokens_per_block": 4, "max_tokens": 88}}
    planned = speculation and speculation | {"adaptive": True}
    llm = make_llm(target, speculative_config=planned, enable_iter_perf_stats=True, **with_graphs | SMALL | tight)
    plain = make_llm(target, **with_graphs | SMALL | UNCAPTURED | ({} if ON_GPU else {"backend_kernels": "auto"}))
    assert ids(llm.generate(PROMPTS[:5], PARAMS)) == ids(plain.generate(PROMPTS[:5], PARAMS))
    assert_all_pages_free(llm)
    steps = llm.get_stats()
    assert sum(step["inflightBatchingStats"]["numPausedRequests"] for step in steps) > 0
    assert (
        len({step["inflightBatchingStats"]["numGenRequests"] for step in steps if step["deviceStats"]["captured"]}) > 1
    )
    assert all(step["deviceStats"]["busyMS"] > 0 for step in steps)


@pytest.mark.parametrize("mode", slow_without_a_gpu(MODES, quick=["mtp-vanilla"]))
def test_padding_changes_nothing_that_a_request_owns(make_llm, with_graphs, mode):
    target, speculation = MODES[mode]
    options = {"speculative_config": speculation, "cuda_graph_config": {"batch_sizes": [4]}}
    llm, checked = make_llm(target, **with_graphs | SMALL | options), []
    step, graphs = parts(llm).batch_io.runner.step, parts(llm).batch_io.runner.graphs
    owners = vars(step.state), vars(step.sampler), vars(step.draft_budget), {"counts": step.options.tables.counts}
    tables = [value for owner in owners for value in owner.values() if torch.is_tensor(value)]
    tables += [
        step.page_state,
        *(part for cache in (*step.target_caches, *step.draft_caches) for part in (cache.keys, cache.values)),
    ]

    def replay_padding(index, _):
        if index == 2:
            before = [table[:-1].clone() for table in tables]  # the last slot, page or place is padding's
            for shape in list(graphs.cache.graphs):
                graphs.replay(shape, padding_inputs(4, step.state.padding_slot))
            checked.extend(torch.equal(table[:-1], old) for table, old in zip(tables, before, strict=True))

    before_each_step(llm, replay_padding)
    llm.generate(PROMPTS[:4], SamplingParams(max_tokens=10, temperature=1.0, seed=0))
    assert set(checked) == {True}


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        ({}, {1: 1, 3: 4, 5: 8, 9: 12, 12: 12}),
        ({"max_batch_size": 6}, {3: 4, 5: 6, 7: None}),
        ({"batch_sizes": [3, 64]}, {1: 3, 4: 12}),
        ({"enable_padding": False, "max_batch_size": 6}, {3: 3, 5: 5, 7: None}),
        ({"enable_padding": False, "batch_sizes": [1, 4]}, {1: 1, 2: None, 4: 4, 5: None}),
    ],
)
@pytest.mark.sampled(2)
def test_the_config_chooses_the_batch_sizes(make_llm, with_graphs, random_model, config, sizes):
    llm = make_llm(random_model, **with_graphs | SMALL | {"max_batch_size": 12, "cuda_graph_config": config})
    dispatcher, seen = parts(llm).batch_io._graphs, {}
    before_each_step(llm, lambda _, batch: seen.update({len(batch.entries): dispatcher.choose(batch)}))
    for count, size in sizes.items():
        llm.generate([[1]] * count, SamplingParams(max_tokens=2, ignore_eos=True))
        assert seen[count] == (GraphKey(size, size, 0, 0, num_logits=size) if size else "batch_size")


@pytest.mark.parametrize("has_memory", [True, False])
def test_a_narrower_shape_earns_its_graph_if_there_is_memory(make_llm, with_graphs, random_model, has_memory, caplog):
    options = with_graphs | SMALL | {"speculative_config": self_drafting(2, random_model)}
    llm = make_llm(random_model, **options, cuda_graph_config={"batch_sizes": [1], "max_num_tokens": 0})
    graphs, counts = parts(llm).batch_io.runner.graphs, []
    if not has_memory:
        graphs._capture = Mock(side_effect=torch.OutOfMemoryError)
    before_each_step(llm, lambda *_: counts.append(len(graphs.cache.graphs)))
    params = SamplingParams(max_tokens=6, max_draft_len=0)
    assert ids([llm.generate([5], params)]) == ids(
        [make_llm(random_model, **options | UNCAPTURED).generate([5], params)]
    )
    assert counts == [1, 1, 1] + [1 + has_memory] * 3
    assert caplog.text.count("There is no memory for them") == (not has_memory)


def test_sizes_that_contradict_each_other_are_refused():
    with pytest.raises(
        ConfigError, match=r"max_batch_size: should be left out, or be the largest of batch_sizes \(4\)"
    ):
        CudaGraphConfig(batch_sizes=[1, 4], max_batch_size=8)


def test_uncaptured_steps_are_counted_by_reason(make_llm, with_graphs, random_model):
    options = with_graphs | SMALL | {"speculative_config": self_drafting(2, random_model)}
    llm = make_llm(random_model, **options, cuda_graph_config={"batch_sizes": [1], "max_num_tokens": 2})
    plain = make_llm(random_model, **with_graphs | SMALL | UNCAPTURED)
    prompt, seen = [5, 6, 7], {"prefill"}
    answer = plain.generate(prompt, SamplingParams(max_tokens=6)).outputs[0].token_ids
    for reason, count, fields in [
        ("prefill", 1, {}),
        ("prediction", 1, {"prediction": answer}),
        ("batch_size", 2, {}),
    ]:
        outputs, expected = (
            each.generate([prompt] * count, SamplingParams(max_tokens=6, **fields)) for each in (llm, plain)
        )
        assert ids(outputs) == ids(expected)
        assert llm._executor.status().uncaptured_steps.keys() == (seen := seen | {reason})
    assert plain._executor.status().uncaptured_steps.keys() == {"no_graphs"}


def favouring_even_tokens(request_id, logits, token_ids, stream_ptr, client_id):
    logits[..., ::2] += 3


OPTIONS = {  # and whether the next step may be launched before this one has been read
    "penalised": ({"repetition_penalty": 3.0, "frequency_penalty": 1.0, "min_tokens": 4}, True),
    "guided": ({"guided_decoding": {"regex": "( [n-z][a-z]*){6}"}}, False),
    "scored": ({"logprobs": 2}, True),
    "processed": ({"logits_processor": favouring_even_tokens, "prompt_logprobs": 1, "logprobs": 1}, False),
    "predicted": ({"prediction": list(range(20))}, False),
}


@pytest.mark.parametrize("mode", slow_without_a_gpu(MODES, quick=["dspark"]))
def test_every_option_and_every_mixed_step_is_a_graph(make_llm, with_graphs, mode):
    target, speculation = MODES[mode]
    options = with_graphs | SMALL | {"speculative_config": speculation}
    llm = make_llm(target, **options | {"max_num_tokens": 24}, cuda_graph_config={"batch_sizes": [4]})
    plain = make_llm(target, **with_graphs | SMALL | UNCAPTURED | ({} if ON_GPU else {"backend_kernels": "auto"}))
    events = []
    before_each_step(llm, lambda _, batch: events.append(batch))
    after_each_step(llm, lambda *_: events.append(None))

    for names in ["penalised", "scored"], ["penalised", "guided", "scored"], ["processed", "predicted", "penalised"]:
        first = len(events)
        params = [SamplingParams(max_tokens=7, **OPTIONS[name][0]) for name in names]
        prompts = [[len(names[0]), *prompt] for prompt in PROMPTS[: len(names)]]
        outputs, expected = (each.generate(prompts, params) for each in (llm, plain))
        assert ids(outputs) == ids(expected)
        for output, own in zip(outputs, expected, strict=True):
            assert output.outputs[0].cumulative_logprob == pytest.approx(own.outputs[0].cumulative_logprob, abs=1e-3)

        waits = [name for name in names if not OPTIONS[name][1]]
        overlaps = None not in events[first : first + 2]  # the second launch came before the first result
        assert overlaps == (not waits and mode != "sa")
    assert llm._executor.status().uncaptured_steps.keys() <= {"catching_up"}
    assert any(len({entry.is_context for entry in batch.entries}) == 2 for batch in events if batch)


def test_two_executors_never_share_a_stream_and_closing_frees_the_graphs(make_llm, with_graphs, random_model):
    options = with_graphs | SMALL | {"cuda_graph_config": {"batch_sizes": [1], "max_num_tokens": 0}}
    first = make_llm(random_model, **options)
    graphs = runner_of(first).graphs
    with patch.object(torch.cuda, "Stream", side_effect=[graphs._stream, torch.cuda.Stream()]):
        assert cuda_graphs._stream_other_than([graphs._stream]) != graphs._stream
    assert graphs in cuda_graphs._OPEN
    first.shutdown()
    assert graphs not in cuda_graphs._OPEN
    assert not graphs.cache.graphs


def test_a_step_that_cannot_be_captured_runs_without_graphs(make_llm, with_graphs, random_model, monkeypatch, caplog):
    ingest = LanguageModelDrafter.ingest

    def peeking(self, batch):
        return ingest(self, batch) * (1 if batch.draft_lens.max() > 1 else 2)

    monkeypatch.setattr(LanguageModelDrafter, "ingest", peeking)
    llm = make_llm(random_model, speculative_config=self_drafting(2, random_model), **with_graphs | SMALL)
    assert "Steps run without CUDA graphs" in caplog.text
    plain = make_llm(random_model, **with_graphs | SMALL | {"cuda_graph_config": {"batch_sizes": [1]}})
    outputs, expected = (
        each.generate([[5]], SamplingParams(max_tokens=5, temperature=1, seed=0)) for each in (llm, plain)
    )
    assert ids(outputs) == ids(expected)
    assert llm._executor.status().uncaptured_steps.keys() == {"no_graphs"}
