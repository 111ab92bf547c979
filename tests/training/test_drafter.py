"""The trainer's drafter against the engine's, and against the traces of the libraries that defined the formats."""

import json
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from spec_exec import SamplingParams
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.training import TrainArgs, design
from spec_exec.training.data.teacher import Answer, Teacher
from spec_exec.training.drafter import files, loss
from spec_exec.training.drafter.blocks import Blocks, Example
from spec_exec.training.drafter.loss import Objective
from spec_exec.training.drafter.model import TrainableDrafter
from spec_exec.training.logit_edits import LogitEdits
from spec_exec.training.target import TargetSetup

from probes import record_draft_logits, record_drafts, record_state
from tiny_models import CASES, DATA, TARGET, copy_model, oracle, write_model

PUBLISHED = [
    "dspark-deepspec",
    "dspark-speculators",
    "dspark-speculators-anchor",
    "dflash-deepspec",
    "dflash-speculators",
]
CPU = torch.device("cpu")
ANSWER = Answer((*CASES[0]["prompt"], *CASES[0]["continuation"]), len(CASES[0]["prompt"]))


def setup_of(**llm_options):
    return TargetSetup.of(TrainArgs(target=TARGET, out="unused", llm_options=llm_options), default_threads=1)


def load(folder, answers=(ANSWER,)):
    """Returns the trainer's drafter, and the states of the answers."""
    target = setup_of(dtype="float32")
    spec = files.read_spec(Checkpoint(str(folder)), target.checkpoint, target.spec)
    with closing(Teacher(target, spec.taps)) as teacher:
        return files.load_drafter(Checkpoint(str(folder)), spec, *teacher.tables()), teacher.states(answers)


def blocks_of(drafter, answer, states, anchors):
    example = Example(torch.tensor(answer.tokens), states, torch.tensor(anchors))
    return Blocks.of([example], drafter.num_drafts, CPU, torch.float32)


@torch.no_grad()
def assert_equals_engine(make_llm, folder):
    """Each round's logits and confidences. The trainer is given the engine's own drafts as the previous tokens."""
    speculation = {"speculative_model": folder, "sa_config": None}
    llm = make_llm(dtype="float32", speculative_config=speculation)
    drafts, confidences, logits = record_drafts(llm), record_state(llm, "confidences"), record_draft_logits(llm)
    llm.generate(list(ANSWER.prompt), SamplingParams(max_tokens=100))
    drafter, (states,) = load(folder)
    files.set_tap_scales(drafter, 2.0 ** torch.randint(-3, 3, drafter.tap_scales.shape))

    blocks = blocks_of(drafter, ANSWER, states, [anchor for _, anchor in drafts])
    blocks.previous_tokens[:, 1:] = torch.tensor(list(drafts.values()))[:, :-1]
    drafted = drafter(blocks)
    ours = drafter.logits(drafted.hidden, drafted.markov_features).flatten(0, 1)
    assert len(ours) > 20
    assert_close(ours, torch.cat(logits)[: len(ours), drafter.tables.draft_token_ids], atol=2e-3, rtol=1e-3)
    if drafted.confidence_logits is not None:
        assert_close(drafted.confidence_logits.sigmoid(), torch.tensor(list(confidences.values())), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_drafter_has_the_engines_logits(make_llm, name):
    assert_equals_engine(make_llm, DATA / name)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("dspark-deepspec", {"markov_head_type": "gated", "attention_bias": True, "is_neox_style": False}),
        ("dspark-deepspec", {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}),
        ("dspark-speculators", {"markov_head_type": "rnn", "confidence_head_with_markov": False}),
    ],
)
def test_every_variant_has_the_engines_logits(make_llm, tmp_path, name, config):
    trained, _ = load(DATA / name)
    folder = copy_model(DATA / name, tmp_path / "drafter", **config)
    target = setup_of()
    drafter = TrainableDrafter(files.read_spec(Checkpoint(str(folder)), target.checkpoint, target.spec), trained.tables)
    torch.manual_seed(0)
    for parameter in drafter.parameters():
        parameter.data.normal_(0.5 if parameter.ndim == 1 else 0, 0.2)
    save_file(files.checkpoint_tensors(drafter), folder / "model.safetensors")
    assert_equals_engine(make_llm, folder)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kind", ["dspark", "dflash"])
def test_a_new_drafter_has_the_engines_logits_beyond_its_window(make_llm, run, tmp_path, kind):
    run(kind=kind, draft_vocab_size=100)
    path = tmp_path / "out" / "config.json"
    config = json.loads(path.read_text())
    config["transformer_layer_config"]["sliding_window"] = 9
    path.write_text(json.dumps(config))
    assert_equals_engine(make_llm, path.parent)


@pytest.mark.parametrize("name", PUBLISHED)
@torch.no_grad()
def test_accepted_counts_equal_the_reference_and_an_export_changes_no_tensor(name):
    cases = json.loads((DATA / name / "expected.json").read_text())["cases"][:4]
    answers = [Answer((*case["prompt"], *case["continuation"]), len(case["prompt"])) for case in cases]
    drafter, states = load(DATA / name, answers)
    files.set_tap_scales(drafter, 2.0 ** torch.randint(-3, 3, drafter.tap_scales.shape))
    examples = [
        Example(torch.tensor(answer.tokens), own_states, torch.tensor([each["anchor"] for each in case["rounds"]]))
        for answer, own_states, case in zip(answers, states, cases, strict=True)
    ]
    scores = Objective(drafter, LogitEdits())(Blocks.of(examples, drafter.num_drafts, CPU, torch.float32))
    assert scores.num_accepted.tolist() == [each["accepted"] for case in cases for each in case["rounds"]]
    assert_close(files.checkpoint_tensors(drafter), load_file(DATA / name / "model.safetensors"), atol=0, rtol=0)


def test_a_chunked_loss_has_the_same_gradients(monkeypatch):
    drafter, (states,) = load(DATA / "dspark-deepspec")
    blocks = blocks_of(drafter, ANSWER, states, ANSWER.anchors)

    def gradients():
        return torch.autograd.grad(Objective(drafter, LogitEdits())(blocks).loss, list(drafter.parameters()))

    whole = gradients()
    monkeypatch.setattr(loss, "_MAX_LOGITS_AT_ONCE", 10 * 7 * 256)
    assert_close(gradients(), whole)


@torch.no_grad()
def test_recorded_states_and_tables_give_what_transformers_does():
    with closing(Teacher(setup_of(dtype="float32", max_batch_size=3, max_num_tokens=8), taps=(1, 5))) as teacher:
        pending = [teacher.answer(case["prompt"], 100, temperature=0, seed=0) for case in CASES[:7]]
        recordings = [future.result() for future in pending]
        _, head = teacher.tables()
    model = oracle(TARGET)
    for case, (answer, states, _) in zip(CASES, recordings, strict=False):
        assert list(answer.reply) == case["continuation"]
        expected = model(torch.tensor([answer.tokens[:-1]]), output_hidden_states=True)
        taps = torch.stack([expected.hidden_states[tap][0] for tap in (1, 5)], dim=1)
        assert_close(states[:, :2], taps, atol=1e-4, rtol=1e-4)
        assert_close(states[:, 2] @ head.T, expected.logits[0], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("granite", {"logits_scaling": 8.0}),
        ("gemma3_text", {"final_logit_softcapping": 1.5, "head_dim": 16}),
        ("gemma2", {"final_logit_softcapping": 1.5, "head_dim": 16}),  # these two run on transformers
        ("cohere", {"logit_scale": 0.125}),
    ],
)
@torch.no_grad()
def test_the_loss_is_against_the_targets_scaled_or_capped_logits(tmp_path, family, config):
    folder = write_model(tmp_path / "target", family, dtype=torch.float32, **config)
    args = TrainArgs(target=folder, out="unused")
    target = TargetSetup.of(args, default_threads=1)
    answer = Answer(tuple(range(10, 22)), prompt_length=4)
    new_config = design.new_config(target, design.Recipe.of(target, args), [answer], target.spec.vocab_size)
    (tmp_path / "config.json").write_text(json.dumps(new_config))
    spec = files.read_spec(Checkpoint(str(tmp_path)), target.checkpoint, target.spec)
    with closing(Teacher(target, spec.taps)) as teacher:
        (states,) = teacher.states([answer])
        drafter = TrainableDrafter(spec, files.target_tables(*teacher.tables(), torch.arange(target.spec.vocab_size)))

    blocks = blocks_of(drafter, answer, states, [len(states) - 1])  # only its first draft has a label
    drafted = drafter(blocks)
    logits = drafter.logits(drafted.hidden, drafted.markov_features)[0, 0]
    target_logits = oracle(folder)(torch.tensor([answer.tokens[:-1]])).logits[0, -1]
    expected = torch.nn.functional.cross_entropy(logits, (target_logits / 0.7).softmax(-1))
    assert_close(Objective(drafter, target.logit_edits)(blocks).draft_loss, expected, atol=1e-3, rtol=1e-4)
    assert abs(Objective(drafter, LogitEdits())(blocks).draft_loss - expected) > 0.02


def test_a_quantised_targets_states_are_its_own_and_can_be_computed_again():
    recorded = {}
    for quantization in None, "int4":
        with closing(Teacher(setup_of(quantization=quantization), taps=(1, 5))) as teacher:
            answer, recorded[quantization], _ = teacher.answer(ANSWER.prompt, 8, temperature=0, seed=0).result()
            assert torch.equal(teacher.states([answer])[0], recorded[quantization])
    assert not torch.equal(recorded[None][:5], recorded["int4"][:5])
