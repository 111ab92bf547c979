"""What window layers give back, and where a recurrent model's prefixes can be reused from."""

import random

import pytest

from spec_exec import LlmArgs, SamplingParams
from spec_exec.executor.runner.kv_capacity import CacheCosts, plan_capacity

from family_models import write_family
from probes import after_each_step, assert_all_pages_free, ids, parts

TEXT = random.Random(0).choices(range(250), k=400)
PARAMS = SamplingParams(max_tokens=10, ignore_eos=True)
PAGES = {"tokens_per_block": 4}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("gemma3", "qwen3.5")}
    for name, folder in folders.items():
        write_family(folder, name)
    return folders


def cached_tokens(llm, plain, prompt):
    output = llm.generate(prompt, PARAMS)
    assert ids([output]) == ids([plain.generate(prompt, PARAMS)])
    assert_all_pages_free(llm)
    return output.cached_tokens


def test_a_decoding_request_holds_little_more_than_its_window(make_llm, models):
    llm = make_llm(models["gemma3"], max_batch_size=1, max_num_tokens=32, kv_cache_config=PAGES)
    windows, held = parts(llm).scheduler.pool.windows, []
    after_each_step(llm, lambda batch, _: held.append((batch.entries[0].is_context, windows.num_held)))
    llm.generate(TEXT, PARAMS)
    assert max(count for is_context, count in held if not is_context) <= 4  # for 9 positions and the next
    assert max(count for _, count in held) <= windows.num_pages < 25


def test_a_prefix_is_reused_only_while_the_window_at_its_end_is_there(make_llm, models):
    llm = make_llm(models["gemma3"], max_batch_size=1, max_num_tokens=32, kv_cache_config=PAGES)
    plain = make_llm(models["gemma3"], kv_cache_config={"enable_block_reuse": False})
    prompts = [TEXT, [*TEXT[:390], 1], [*TEXT[:101], 1], [*TEXT[:101], 2]]
    assert [cached_tokens(llm, plain, prompt) for prompt in prompts] == [0, 388, 0, 100]


def test_snapshots_lie_at_the_ends_of_prompts_and_answers_and_where_prompts_part(make_llm, models):
    llm = make_llm(models["qwen3.5"], kv_cache_config=PAGES)
    plain = make_llm(models["qwen3.5"], kv_cache_config={"enable_block_reuse": False})
    next_turn = TEXT[:50] + plain.generate(TEXT[:50], PARAMS).outputs[0].token_ids + [1, 2]
    prompts = [TEXT[:50], TEXT[:50], next_turn, TEXT[:21] + [1] * 9, TEXT[:21] + [2] * 9]
    assert [cached_tokens(llm, plain, prompt) for prompt in prompts] == [0, 48, 56, 0, 20]


def test_snapshots_keep_to_their_budget(make_llm, models):
    llm = make_llm(models["qwen3.5"], kv_cache_config=PAGES | {"max_state_snapshots": 2})
    one_token = SamplingParams(max_tokens=1)
    prompts = [TEXT[:9], TEXT[10:19], TEXT[:9], TEXT[20:29], TEXT[:9], TEXT[10:19]]
    assert [llm.generate(prompt, one_token).cached_tokens for prompt in prompts] == [0, 0, 8, 0, 8, 0]


@pytest.mark.parametrize("spare", [2_000, 30_000, 10**6, 10**9])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_pools_fit_in_the_memory_and_serve_a_request(spare, device):
    args = LlmArgs(model="m").model_copy(update={"device": device})
    costs = CacheCosts(page=10, window_page=9, window_pages_per_request=6, slot=100, snapshot=70)
    capacity = plan_capacity(args, 32768, spare, costs, overhang=0)
    assert capacity.total_bytes <= spare
    assert costs.window_pages_per_request <= capacity.num_window_pages < capacity.num_pages
    assert capacity.num_state_slots >= 1
    assert ("max_batch_size was cut" in "".join(capacity.notices)) == (capacity.num_state_slots < 64)
