"""The options that a step serves itself, on each back end, against the host's editor."""

import pytest
import torch
from torch.testing import assert_close

from spec_exec import RequestError, SamplingParams
from spec_exec.executor.host_logits import HostLogits
from spec_exec.executor.requests import input_processor
from spec_exec.executor.runner.slot_options import SlotOptions
from spec_exec.kernels import Ragged, create_kernels
from spec_exec.models.tree import Tree
from spec_exec.samplers import SampleState, Verification
from spec_exec.samplers.logits_processing import EditTables, LogitEditor
from spec_exec.samplers.logprobs import as_logprobs, score_tokens
from spec_exec.samplers.step_options import StepOptions, step_edits
from spec_exec.samplers.token_set import TokenSet

from conformance import EVERY_MODE
from gpu_stand_ins import DEVICE, ON_GPU, SLOW_WITHOUT_A_GPU
from tiny_models import PROMPTS, TARGET, self_drafting

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on masked lanes

BACKENDS = ["triton"] if ON_GPU else ["cpu", "reference", "triton"]
VOCAB = 151_936 if ON_GPU else 4_133
FEW = [0, 1, 2, 70, VOCAB - 1]  # the tokens of every text, so that they repeat
STOPS = [1, VOCAB - 2]


def assert_same_logprobs(actual, expected):
    ranks, values = (
        [
            [{token: getattr(entry, field) for token, entry in place.items()} for place in own]
            for own in (actual, expected)
        ]
        for field in ("rank", "logprob")
    )
    assert ranks[0] == ranks[1]
    assert_close(*values, atol=2e-4, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("parents", [[0, 0, 1, 2, 3], [0, 0, 0, 1, 2]], ids=["chain", "tree"])
def test_each_row_is_edited_for_its_own_path_and_scored_as_it_was(backend, parents):
    torch.manual_seed(0)
    kernels = create_kernels(backend, torch.float32, 1, torch.device(DEVICE))
    options = SlotOptions(kernels, num_slots=4, vocab_size=VOCAB, max_logit_rows=20)
    every_edit = {
        "repetition_penalty": 1.7,
        "presence_penalty": 0.3,
        "frequency_penalty": -0.9,
        "prompt_ignore_length": 3,
        "logit_bias": {2: 4.0, 900: -2.0},
        "embedding_bias": torch.randn(VOCAB),
        "min_tokens": 4,
    }
    params = [SamplingParams(**every_edit), SamplingParams(), SamplingParams(presence_penalty=2.0)]
    slots, lengths, texts = [2, 0, 3], [5, 3, 4], torch.tensor(FEW)[torch.randint(len(FEW), (3, 13))]
    texts[0, 0] = 500  # it occurs only where it is not counted

    editors = []
    for slot, own, text in zip(slots, params, texts, strict=True):
        tables = EditTables.of(own, [(77,)] if own.min_tokens else [])
        edits = step_edits(own, tables, prompt_len=7, stop_ids=STOPS, vocab_size=VOCAB)
        edits = edits._replace(is_masked=slot == 3) if slot else None
        options.setup_slot(slot, StepOptions(edits, num_scores=[1, 0, 21, 4][slot]), text[:8].to(DEVICE))
        editors.append(LogitEditor(0, 7, own, tables, STOPS, grammar=None))
        editors[-1].catch_up(text[:9].tolist())
    slots = torch.tensor(slots, device=DEVICE)
    options.commit(slots, SampleState(texts[:, 8:10].to(DEVICE), torch.ones_like(slots)))
    masks = [TokenSet(bytes(torch.randint(256, (VOCAB // 8 + 1,)).tolist()), VOCAB) for _ in range(4)]
    options.set_masks(slice(8, 12), torch.stack([mask.as_words() for mask in masks]))

    tree = None if parents[2] else Tree.of(torch.tensor([parents] * 3, device=DEVICE))
    rows = Ragged.of(torch.tensor(lengths, device=DEVICE), 14)
    verification = Verification(slots, torch.full_like(slots, 8), rows, texts[:, 9:].to(DEVICE), tree)
    raw = torch.randn(14, VOCAB) * 3
    logits = raw.to(DEVICE, copy=True)
    originals = options.edit(logits, verification)

    expected = raw.clone()
    for request, editor in enumerate(editors):
        paths = [[]]
        for node in range(1, 5):
            paths.append([*paths[parents[node]], int(texts[request, 8 + node])])
        for node in range(lengths[request]):
            editor.edit(expected[sum(lengths[:request]) + node], paths[node])
    expected[8:12].masked_fill_(~torch.stack([mask.as_bools() for mask in masks]), -torch.inf)
    assert_close(logits.cpu(), expected)
    assert expected[0, 1] == -torch.inf < expected[3, 1]  # the stop token is allowed once the path is long enough

    nodes = torch.tensor([0, 2] if tree else [0, 1])
    gained = torch.stack([raw[[0, 5, 8]].argmax(1), torch.tensor([3, 4, VOCAB - 1])], dim=1)
    path = nodes.expand(3, 2).to(DEVICE) if tree else None
    scores = options.score(originals, verification, SampleState(gained.to(DEVICE), torch.full_like(slots, 2), path))
    for request, (first_row, count) in enumerate([(0, 21), (5, 1), (8, 4)]):
        own = as_logprobs(type(scores)(*(part[request] for part in scores)), count)
        assert_same_logprobs(own, score_tokens(raw[first_row + nodes], gained[request].tolist(), count - 1))


@pytest.mark.parametrize("backend", BACKENDS)
def test_of_equal_logits_the_lower_token_comes_first(backend):
    kernels = create_kernels(backend, torch.float32, 1, torch.device(DEVICE))
    logits = torch.full((1, VOCAB), -torch.inf, device=DEVICE)
    logits[0, [VOCAB - 1, 9, 4100]] = -1.0
    first = torch.zeros(1, dtype=torch.int64, device=DEVICE)
    scores = kernels.score_tokens(logits, first, first + 4100, first + 6, 21)
    assert (scores.tokens[0, :6].tolist(), scores.ranks.tolist()) == ([4100, 9, 4100, VOCAB - 1, 0, 1], [1])


MODES = {"chain": self_drafting(3), "tree": EVERY_MODE["eagle3-tree"].speculation}


@pytest.mark.parametrize(
    ("backend", "mode"),
    [
        pytest.param(backend, mode, marks=SLOW_WITHOUT_A_GPU if backend == "triton" else [])
        for backend in BACKENDS
        for mode in MODES
    ],
)
@pytest.mark.timeout(900)
def test_requests_get_what_the_hosts_editor_gives_them(make_llm, monkeypatch, backend, mode):
    options = {"backend_kernels": backend, "device": DEVICE, "dtype": "float32", "max_batch_size": 8}
    llm = make_llm(TARGET, speculative_config=MODES[mode], max_num_tokens=128, max_seq_len=64, **options)
    usual = llm.generate(PROMPTS[0], SamplingParams(max_tokens=4)).outputs[0].token_ids
    cases = [
        {"repetition_penalty": 5.0, "prediction": usual},
        {"presence_penalty": 15.0, "frequency_penalty": 3.0, "prompt_ignore_length": 4},
        {"logit_bias": {usual[1]: -100}, "temperature": 2.0, "seed": 1},
        {"bad_token_ids": [usual[2]]},
        {"min_tokens": 6, "stop_token_ids": usual[:2]},
        {"guided_decoding": {"regex": "( [n-z][a-z]*){6}"}, "repetition_penalty": 1.5},
    ]
    params = [SamplingParams(max_tokens=10, logprobs=3, **case) for case in cases]

    with monkeypatch.context() as patch:
        patch.setattr(LogitEditor, "edit", lambda *_: pytest.fail("the host edited a row"))
        outputs = llm.generate([PROMPTS[0]] * len(params), params)
    monkeypatch.setattr(input_processor, "step_edits", lambda *args, **kwargs: None)
    for output, expected in zip(outputs, llm.generate([PROMPTS[0]] * len(params), params), strict=True):
        assert output.outputs[0].token_ids == expected.outputs[0].token_ids != usual
        assert_same_logprobs(output.outputs[0].logprobs, expected.outputs[0].logprobs)


def test_only_some_options_visit_the_host(make_llm, monkeypatch):
    llm, visits = make_llm(speculative_config=self_drafting(), max_batch_size=2, max_num_tokens=64), []
    visit = HostLogits.__call__
    monkeypatch.setattr(HostLogits, "__call__", lambda *args: visits.append(visit(*args)))

    def visits_host(**options):
        visits.clear()
        llm.generate(PROMPTS[0], SamplingParams(max_tokens=3, **options))
        return bool(visits)

    assert not visits_host(repetition_penalty=2, logit_bias={3: 1}, min_tokens=2, bad_token_ids=[4], logprobs=20)
    assert visits_host(logprobs=21)
    assert visits_host(no_repeat_ngram_size=2)
    with pytest.raises((RequestError, ValueError), match="leave no token"):
        visits_host(bad_token_ids=list(range(256)))
