"""A trace of the step must hold for every later step of its bucket, as a CUDA graph will have to."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from spec_exec import RequestError, SamplingParams
from spec_exec.executor.step import Bucket, StepInputs
from spec_exec.modes.draft_target import LanguageModelDrafter

from conformance import EVERY_MODE
from probes import ids, parts
from tiny_models import CASES, oracle, write_model

K, REQUESTS = 3, 4
PROMPTS = [[5, 6, 7, 5, 6, 7, 5], [9] * 13, [1, 2]]
PARAMS = [
    SamplingParams(max_tokens=30),
    SamplingParams(max_tokens=22, temperature=1.0, top_k=40, top_p=0.95, seed=1),
    SamplingParams(max_tokens=16, temperature=3.0, seed=2, max_draft_len=2),
]
TRACEABLE = {
    "dtype": "float32",
    "backend_kernels": "reference",
    "max_batch_size": REQUESTS,
    "max_seq_len": 64,
    "kv_cache_config": {"tokens_per_block": 8},
}


class TraceAndReplay:
    """Pads each decode step to one bucket. Traces the first on fake tensors, then checks the trace on all."""

    def __init__(self, llm):
        self.step, self.graph, self.seen = parts(llm).engine.step, None, []
        rows = REQUESTS * (self.step.needs.max_drafts + 1)
        self.bucket = Bucket(rows, rows, self.step.state.page_table.shape[1], REQUESTS * (K + 1), K)
        parts(llm).engine.run = self

    def __call__(self, bucket, inputs):
        if bucket.num_rows != bucket.num_logits:
            return self.step(bucket, inputs)
        fills = (self.step.state.padding_slot, 0) * 2 + (0,)
        inputs = StepInputs(*(F.pad(t, (0, REQUESTS - len(t)), value=v) for t, v in zip(inputs, fills, strict=True)))
        if self.graph is None:
            with torch.inference_mode(False):
                self.graph = make_fx(self.run_directly, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)

        before = self.snapshot()
        expected, expected_state = self.run_directly(*inputs), self.snapshot()
        for tensor, saved in zip(self.state(), before, strict=True):
            tensor.copy_(saved)
        replayed = self.graph(*inputs)
        torch.testing.assert_close((replayed, self.snapshot()), (expected, expected_state), rtol=0, atol=0)
        self.seen.append((tuple(inputs.num_rows.tolist()), tuple(replayed.counts.tolist())))
        return replayed

    def run_directly(self, *inputs):
        return self.step(self.bucket, StepInputs(*inputs))

    def state(self):
        owners = [vars(self.step.state), vars(self.step.sampler)]
        caches = [*self.step.target_caches, *self.step.draft_caches]
        tensors = [value for owner in owners for value in owner.values() if torch.is_tensor(value)]
        return [*tensors, self.step.page_state] + [tensor for cache in caches for tensor in (cache.keys, cache.values)]

    def snapshot(self):
        return [tensor.clone() for tensor in self.state()]


@pytest.fixture(scope="module")
def drafter(tmp_path_factory):
    """The random model with one matrix changed: right some of the time."""
    model = oracle(write_model(folder := tmp_path_factory.mktemp("drafter")))
    for parameter in model.model.layers[1].mlp.down_proj.parameters():
        parameter.data *= 0.5
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def make_traceable(make_llm, random_model, drafter):
    def make(mode, rejection=False):
        speculation = {"decoding_type": mode, "max_draft_len": K, "use_rejection_sampling": rejection}
        if mode == "Draft_Target":
            speculation["speculative_model"] = drafter
        return make_llm(random_model, speculative_config=speculation, **TRACEABLE)

    return make


@pytest.mark.parametrize(("mode", "rejection"), [("Draft_Target", False), ("Draft_Target", True), ("SA", False)])
def test_one_trace_serves_every_step_of_its_bucket(make_traceable, mode, rejection):
    check_trace(lambda: make_traceable(mode, rejection), PROMPTS)


VARIANTS = (
    "dspark-fill-in",
    "dflash",
    "eagle3",
    "eagle3-static",
    "mtp-vanilla",
    "mtp-tree",
)  # whose code the other modes cover


@pytest.mark.parametrize(
    "mode", [pytest.param(mode, marks=[pytest.mark.slow] * (mode in VARIANTS)) for mode in EVERY_MODE]
)
def test_every_neural_mode_can_be_traced(make_llm, mode):
    target, speculation = EVERY_MODE[mode]
    further = {
        "dspark": {"use_rejection_sampling": True},
        "eagle3-tree": {"sa_config": {"threshold": 2}},
        "eagle3-static": {"eagle_choices": [[0], [1], [0, 0]]},
        "mtp": {
            "use_relaxed_acceptance_for_thinking": True,
            "begin_thinking_phase_token": 252,
            "end_thinking_phase_token": 0,
            "relaxed_topk": 3,
            "relaxed_delta": 1,
        },
    }
    speculation = speculation | {"max_draft_len": K} | further.get(mode, {})
    check_trace(
        lambda: make_llm(target, speculative_config=speculation, **TRACEABLE), [case["prompt"] for case in CASES[:3]]
    )


def check_trace(make, prompts):
    replay = TraceAndReplay(llm := make())
    outputs = llm.generate(prompts, PARAMS)
    lengths, counts = zip(*replay.seen, strict=True)
    assert len(set(lengths)) >= 3
    assert len(set(counts)) >= 3
    assert ids(outputs) == ids(make().generate(prompts, PARAMS))  # padding changed nothing


def test_a_planted_read_of_the_device_fails_the_trace(make_traceable, monkeypatch):
    advance = LanguageModelDrafter.advance

    def peeking(self, batch, rows, hidden):
        return advance(self, batch, rows, hidden) if batch.draft_lens.max().item() > 1 else hidden

    monkeypatch.setattr(LanguageModelDrafter, "advance", peeking)
    assert make_traceable("Draft_Target").generate(PROMPTS, PARAMS)[0].finished  # harmless when run directly
    TraceAndReplay(llm := make_traceable("Draft_Target"))
    with pytest.raises(RequestError, match=r"(?i)data.?dependent"):
        llm.generate(PROMPTS, PARAMS)
