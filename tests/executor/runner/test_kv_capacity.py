"""The size of the KV pool, from the options and the free memory."""

import pytest

from spec_exec import LlmArgs
from spec_exec.executor.runner.kv_capacity import CacheCosts, plan_capacity


@pytest.mark.parametrize(
    ("cache", "available", "expected"),
    [
        ({}, 64, (20_480, 8192)),  # 2 GiB
        ({}, 5, (3840, 3840)),  # half of what the weights leave, which also limits a sequence
        ({"max_tokens": 100_000}, 64, (100_000, 8192)),
        ({"max_tokens": 100_000}, 6, (17_920, 8192)),
        ({"free_gpu_memory_fraction": 0.1}, 64, (61_184, 8192)),
    ],
)
def test_the_size_of_the_pool(cache, available, expected):
    spare = int((available - 4.25) * 2**30)
    costs = CacheCosts(page=(1 << 30) // 10_240 * 32)
    capacity = plan_capacity(LlmArgs(model="m", kv_cache_config=cache), 8192, spare, costs, 0)
    assert (capacity.num_pages * 32, capacity.max_seq_len) == expected
