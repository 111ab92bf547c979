"""The CUDA path from loading to launch, with the meta device in the GPU's place."""

from dataclasses import replace

import pytest
import torch

from spec_exec import ConfigError, ExecutorRequest, InsufficientMemoryError, SamplingParams
from spec_exec.executor.runner.cuda_graphs import CudaGraphs
from spec_exec.executor.runner.inputs import GraphKey, StepInputs, StepSizes, padding_inputs
from spec_exec.executor.runner.step import Step
from spec_exec.executor.runner.transfer import send
from spec_exec.executor.startup.args import parse_args
from spec_exec.executor.startup.build_executor import build_components
from spec_exec.kernels.reference import ReferenceKernels
from spec_exec.models.causal_lm import CausalLM

from conformance import EVERY_MODE
from gpu_stand_ins import ON_GPU, MetaGpu
from tiny_models import PROMPTS, TARGET, self_drafting

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(ON_GPU, reason="needs no GPU")

MODES = {
    **EVERY_MODE,
    "draft-target": (TARGET, self_drafting(2, adaptive=True, use_rejection_sampling=True)),
    "plain": (TARGET, None),
}


@pytest.fixture
def gpu(monkeypatch):
    from spec_exec.kernels.triton import TritonKernels

    monkeypatch.setattr(TritonKernels, "is_interpreted", lambda _: False)
    with MetaGpu(monkeypatch) as mode:
        yield mode


def load(model=TARGET, **options):
    return build_components(parse_args({"model": model, "max_batch_size": 2, "cuda_graph_config": None} | options))


def launch_three_steps(gpu, parts):
    """Each behind the last, which is never read. The third is of a new shape."""
    gpu.is_strict, batch, launched, processor = True, None, [], parts.input_processor
    for number, prompt in enumerate(PROMPTS[:2]):
        request = ExecutorRequest(prompt, SamplingParams(temperature=0.8, top_k=5, max_draft_len=1))
        parts.scheduler.add(*processor.make_requests([request], iter([number])))
    with torch.inference_mode():
        for _ in range(3):
            batch = parts.scheduler.schedule(batch)
            launched.append(parts.batch_io.launch(batch))
    return launched


QUICK = ("dspark-fill-in", "eagle3-tree", "mtp-vanilla", "draft-target")


@pytest.mark.parametrize("mode", [pytest.param(mode, marks=[pytest.mark.slow] * (mode not in QUICK)) for mode in MODES])
@pytest.mark.sampled(2)
def test_no_tensor_is_on_the_wrong_device_and_a_launch_never_waits(gpu, mode):
    target, speculation = MODES[mode]
    parts = load(target, speculative_config=speculation, cuda_graph_config={"batch_sizes": [2]})
    launched = launch_three_steps(gpu, parts)
    assert [step.uncaptured for step in launched[:2]] == [None, None]
    assert {"_attend", "_read_clock", "_pick_winners"} <= {*gpu.launches}
    assert gpu.strays == []


def run_on_padding(step, sizes, num_requests):
    with torch.inference_mode():
        step(sizes, StepInputs(*send(padding_inputs(num_requests, step.state.padding_slot), step.kernels.device)))


@pytest.mark.parametrize("mode", ["dspark", pytest.param("draft-target", marks=pytest.mark.slow)])
def test_no_kernel_is_first_compiled_while_serving(gpu, mode):
    target, speculation = MODES[mode]
    parts = load(target, speculative_config=speculation, max_batch_size=12, max_num_tokens=200)
    step = parts.batch_io.runner.step
    at_start = set(gpu.variants)
    for num_requests, num_rows, draft_len in (1, 1, 0), (1, 5, 1), (3, 24, 2), (5, 37, 1), (2, 150, 2), (11, 90, 0):
        run_on_padding(step, StepSizes(num_rows, num_requests, 3, num_rows, draft_len), num_requests)
    assert gpu.variants - at_start == set()


@pytest.mark.parametrize(("mode", "num_rows", "draft_len", "most"), [("plain", 1, 0, 120), ("dspark", 8, 7, 290)])
def test_a_step_has_few_launches(gpu, mode, num_rows, draft_len, most):
    target, speculation = MODES[mode]
    step = load(target, speculative_config=speculation).batch_io.runner.step
    key = GraphKey(1, num_rows, num_rows if draft_len else 0, draft_len, num_logits=num_rows)
    gpu.launches.clear()
    run_on_padding(step, key.step_sizes(num_pages=4), num_requests=1)
    assert 64 < len(gpu.launches) <= most  # the target's eight layers have eight each


def test_a_tensor_that_is_left_behind_is_noticed(gpu):
    parts = load()
    target = parts.batch_io.runner.step.target
    target.norm = replace(target.norm, gain=torch.ones(target.hidden_size))
    launch_three_steps(gpu, parts)
    assert set(gpu.strays) == {"_rms_norm"}


def test_auto_picks_the_gpu_with_its_own_defaults(gpu, random_model):
    args = parse_args({"model": random_model})
    assert (args.device, args.max_batch_size, args.token_budget) == ("cuda", 128, 8192)
    assert (args.disable_overlap_scheduler, args.cuda_graph_config.enable_padding) == (False, True)
    assert parse_args({"model": random_model, "backend_kernels": "cpu"}).device == "cpu"
    parts = load(random_model, disable_overlap_scheduler=True)
    assert (parts.kernels.name, parts.batch_io.runner.graphs, parts.batch_io.runner.step.draft_budget) == (
        "triton",
        None,
        None,
    )


@pytest.mark.parametrize("quantization", ["int8", pytest.param("int4", marks=pytest.mark.slow)])
def test_quantised_weights_stay_quantised_on_the_gpu(gpu, quantization):
    parts = load(quantization=quantization)
    weight = parts.batch_io.runner.step.target.head.weight
    assert weight.format.is_quantised
    assert weight.data.dtype is torch.uint8
    launch_three_steps(gpu, parts)
    assert gpu.strays == []


def test_an_old_gpu_is_not_used(gpu, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    assert parse_args({"model": "m"}).device == "cpu"
    assert "capability 7.5" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda"}, "without CUDA|finds no GPU"),
        ({"device": "cuda", "backend_kernels": "cpu"}, "Remove one"),
        ({"device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
        ({"backend_kernels": "triton"}, "bfloat16 wrongly"),
    ],
)
def test_what_cannot_run_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        load(**options)


@pytest.fixture
def shrinking(gpu, monkeypatch):
    """Call it with the memory that is free once the weights are loaded. A step takes 1 MB."""

    def leave(free_bytes):
        original = CausalLM.__init__

        def loaded(*args, **kwargs):
            original(*args, **kwargs)
            gpu.free_bytes = free_bytes

        monkeypatch.setattr(CausalLM, "__init__", loaded)

    return leave


@pytest.mark.parametrize(
    ("options", "pool_bytes"),
    [
        ({}, 0.9 * 9),
        ({"kv_cache_config": {"free_gpu_memory_fraction": 0.5}}, 0.5 * 9),
        ({"cuda_graph_config": {"batch_sizes": [1]}}, 0.9 * 8),
    ],
)
def test_the_pool_is_a_share_of_what_the_profiled_step_leaves(shrinking, random_model, options, pool_bytes):
    shrinking(10 << 20)
    parts = load(random_model, max_batch_size=1000, **options)
    page_bytes = 32 * 2 * 2 * 2 * 12 * 2  # tokens, layers, keys and values, heads, features, bytes
    assert parts.scheduler.pool.num_pages == int(pool_bytes * 2**20) // page_bytes
    assert parts.batch_io.runner.step.target_caches[0].num_pages == parts.scheduler.pool.num_pages


def test_a_small_pool_limits_the_sequence(shrinking, random_model, caplog):
    shrinking((1 << 20) + 30_000)
    parts = load(random_model)
    assert parts.args.max_seq_len == parts.input_processor._sampler.args.max_seq_len == 128
    assert ["max_seq_len was cut to 128" in message for message in caplog.messages] == [True]


def test_steps_that_leave_no_room_are_refused(shrinking, random_model):
    shrinking(1 << 19)
    with pytest.raises(
        InsufficientMemoryError, match=r"Steps need 1.0 MB of the 0.5 MB.*Lower max_num_tokens \(8192\)"
    ):
        load(random_model)


@pytest.mark.parametrize(
    ("owner", "name", "remedy"),
    [
        (ReferenceKernels, "pack", "the weights.*smaller model"),
        (Step, "__call__", "a step of the largest size. Lower max_num_tokens"),
        (ReferenceKernels, "allocate_kv", "the KV cache. Lower kv_cache_config.free_gpu_memory_fraction"),
        (CudaGraphs, "_capture", "CUDA graphs.*cuda_graph_config.max_batch_size"),
    ],
)
def test_running_out_of_memory_says_what_to_lower(gpu, monkeypatch, random_model, owner, name, remedy):
    original = getattr(owner, name)

    def exhausted(*args, **kwargs):
        if name == "allocate_kv" and args[2] == 1:  # the profiling pass's one page
            return original(*args)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(owner, name, exhausted)
    with pytest.raises(InsufficientMemoryError, match=remedy):
        load(random_model, cuda_graph_config={})
