"""Dynamic trees, the static one, and the widths that each kind of draft gives the sampler."""

import pytest
import torch

from spec_exec import SamplingParams, SpecSampler
from spec_exec.kernels import Ragged, create_kernels, philox
from spec_exec.models.tree import Tree
from spec_exec.samplers import Verification

from conformance import TRACES, pair, tree
from plain_maths import Statement
from probes import accept_length, ids, record_drafts, record_state, step_of
from tiny_models import DATA, PROMPTS, TARGET

SIX_NODES = [[0], [1], [2], [0, 0], [0, 1], [1, 0]]
GREEDY = SamplingParams(max_tokens=64)


@pytest.mark.parametrize(
    ("models", "widths"),
    [
        (pair("dspark-deepspec", max_draft_len=6), (7, 7)),
        (pair("eagle3-original", max_draft_len=6), (7, 7)),
        (pair("pard", max_draft_len=6), (12, 7)),
        (tree("eagle3-original", 6, 10), (61, 7)),
        (tree("mtp-deepseek-v3", 1, 4), (5, 2)),
        (pair("eagle3-original", max_draft_len=2, eagle_choices=str(SIX_NODES)), (7, 7)),
    ],
)
def test_wire_and_accepted_widths(make_llm, models, widths):
    llm = make_llm(models.target, speculative_config=models.speculation, enable_iter_perf_stats=True)
    sampler = step_of(llm).sampler
    assert type(sampler) is SpecSampler
    assert (sampler.wire_width, sampler.accepted_width) == widths
    stats = llm.generate(PROMPTS[0], GREEDY).outputs[0].speculative_decoding
    assert len(stats.acceptance_histogram) == widths[1]
    rows = max(step["inflightBatchingStats"]["numScheduledTokens"] for step in llm.get_stats()[1:])
    assert rows == widths["use_dynamic_tree" not in models.speculation]  # PARD's padding is never computed


def test_a_static_tree_accepts_more_than_its_depth(make_llm):
    llm = make_llm(speculative_config=pair("eagle3-deepspec", max_draft_len=2, eagle_choices=SIX_NODES).speculation)
    assert accept_length(llm.generate(PROMPTS, GREEDY)) > 3.5


def test_the_walk_takes_the_branch_that_the_target_takes():
    args = SpecSampler.Args(max_num_sequences=3, max_seq_len=64, max_draft_len=3, max_total_draft_tokens=6)
    sampler, slots = SpecSampler(args, create_kernels("cpu", torch.float32, 1), vocab_size=10), torch.arange(3)
    shape = Tree.of(torch.tensor([[0, 0, 0, 1, 2, 2, 5]] * 3))
    drafts = torch.tensor([[1, 2, 4, 3, 4, 5]] * 3)
    targets = [[2, 4, 4, 0, 0, 5, 9], [7, 4, 4, 0, 0, 5, 9], [2, 4, 4, 0, 0]]  # the last is cut to four drafts
    logits = torch.eye(10)[[token for row in targets for token in row]]
    rows = Ragged.of(torch.tensor([len(row) for row in targets]), len(logits))
    state = sampler.sample_async(logits, Verification(slots, slots + 10, rows, drafts, shape))
    kept = [
        (tokens[:n], path[:n])
        for tokens, path, n in zip(state.tokens.tolist(), state.path.tolist(), state.counts, strict=True)
    ]
    assert kept == [([2, 4, 5, 9], [0, 2, 5, 6]), ([7], [0]), ([2, 4], [0, 2])]


def test_the_tree_is_the_best_of_a_plain_search(make_llm):
    depth, branching, budget = 4, 3, 9
    speculation = tree("eagle3-speculators", depth, branching, max_total_draft_tokens=budget).speculation
    llm, statement = (
        make_llm(dtype="float32", speculative_config=speculation),
        Statement(TARGET, DATA / "eagle3-speculators"),
    )
    drafts, parents = record_drafts(llm), record_state(llm, "parents")
    output = llm.generate(PROMPTS[:2], SamplingParams(max_tokens=100))[1]
    text = output.prompt_token_ids + output.outputs[0].token_ids
    keys = [key for key in drafts if key[0] == output.request_id][:8]
    assert len(keys) == 8
    for key in keys:
        frontier, seen = [(0.0, [])], []
        for _ in range(depth):
            children = []
            for score, path in frontier:
                best = statement.eagle3(text[: key[1] + 1], path, taps=(1, 3, 6))[-1].log_softmax(-1).topk(branching)
                children += [(score + float(value), [*path, int(token)]) for value, token in zip(*best, strict=True)]
            seen, frontier = seen + children, sorted(children, key=lambda node: -node[0])[:branching]
        paths = [[]]
        for token, parent in zip(drafts[key], parents[key], strict=False):
            paths.append([*paths[parent], token])
        scores = {tuple(path): score for score, path in seen}  # compared, as tied paths may come in either order
        best_scores = sorted(scores.values(), reverse=True)[:budget]
        assert [scores[path] for path in dict.fromkeys(map(tuple, paths[1:]))] == pytest.approx(best_scores, abs=1e-4)


@pytest.mark.parametrize("name", ["eagle3-speculators", "mtp-deepseek-v3-k3"])
@pytest.mark.parametrize("settings", [{}, {"temperature": 2.0, "top_p": 0.95, "seed": 1}], ids=["greedy", "sampled"])
def test_a_tree_accepts_more_than_a_chain_of_its_depth(make_llm, name, settings):
    outputs = [
        make_llm(target, speculative_config=speculation).generate(PROMPTS, GREEDY.model_copy(update=settings))
        for target, speculation in (pair(name), tree(name, TRACES[name]["num_draft_tokens"], 4))
    ]
    assert ids(outputs[0]) == ids(outputs[1])
    assert accept_length(outputs[1]) > 1.1 * accept_length(outputs[0])


def test_a_tree_without_branches_is_the_chain(make_llm):
    drafted = []
    for target, speculation in pair("mtp-deepseek-v3-k3"), tree("mtp-deepseek-v3", 3, 1):
        drafted.append(record_drafts(llm := make_llm(target, speculative_config=speculation)))
        llm.generate(PROMPTS[:3], GREEDY)
    assert len(drafted[0]) > 30
    assert drafted[0] == drafted[1]


def test_a_sampled_tree_is_ranked_under_the_targets_noise(make_llm):
    llm = make_llm(speculative_config=tree("eagle3-original", 2, 3).speculation)
    llm.generate(PROMPTS[0], SamplingParams(max_tokens=1, temperature=1.5, seed=11))  # sets up slot 0
    torch.manual_seed(0)
    logits, positions = torch.randn(200, 256) * 8, torch.arange(1, 201)
    tokens, _ = step_of(llm).sampler.rank_drafts(logits, torch.zeros_like(positions), positions, 3)
    noisy = logits / 1.5 + philox.gumbel(torch.full_like(positions, 11), positions - 1, 256)
    assert torch.equal(tokens, noisy.topk(3).indices)
    assert (tokens[:, 0] != logits.argmax(-1)).sum() > 40
