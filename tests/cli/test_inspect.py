import json

import pytest
import yaml

from spec_exec import SamplingParams, host

from conformance import EVERY_MODE, MTP, TRACES, altered, tree
from gpu_stand_ins import MetaGpu
from probes import accept_length
from tiny_models import DATA, PROMPTS, TARGET

WARNING = "accept length is only"
PARAMS = SamplingParams(max_tokens=64)


def config_only(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(config)
    return folder


def test_it_needs_no_file_but_the_configs(cli, tmp_path):
    target, draft = (
        config_only(tmp_path / name, (DATA / name / "config.json").read_text())
        for name in ("target", "dspark-speculators")
    )
    code, out, _ = cli("inspect", target, "--draft", draft, "--max-draft-len", 5, "--json")
    expected = {"mode": "DSpark", "variant": "QWEN3", "convention": "fill-in", "gamma": 7, "taps": [1, 4, 6]}
    expected |= {"draft_width": 8, "wire_width": 6, "accepted_width": 6}
    report = json.loads(out)
    assert (code, {key: report[key] for key in expected}) == (0, expected)
    assert report["memory"]["target_bytes"] == pytest.approx((TARGET / "model.safetensors").stat().st_size, rel=0.03)
    assert report["memory"]["kv_bytes_per_token"] == (8 + 2) * 2 * 2 * 32 * 2
    held = sum(report["memory"][part] for part in ("program_bytes", "target_bytes", "draft_bytes"))
    assert held < report["memory"]["peak_bytes"] < held + report["memory"]["target_bytes"]


def test_a_targets_own_drafter_is_shown(cli):
    code, out, _ = cli("inspect", MTP)
    assert code == 0
    assert {"mode MTP", "convention Eagle-style", "taps [3]"} <= {" ".join(line.split()) for line in out.splitlines()}


def test_a_refusal_comes_with_what_was_found(cli, tmp_path):
    v4 = config_only(tmp_path / "v4", json.dumps({"model_type": "deepseek_v4", "dspark_target_layer_ids": [40]}))
    message, out, _ = cli("inspect", v4, "--json")
    report = json.loads(out)
    assert (report["mode"], report["variant"], f"error: {report['error']}") == ("DSpark", "DEEPSEEK_V4", message)
    assert "need --probe" in cli("inspect", TARGET, "--prompt", "a")[0]
    assert "is a DSpark drafter" in cli("inspect", DATA / "dspark-deepspec")[0]


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("dspark-speculators", {"sample_from_anchor": True}),
        ("dspark-speculators-anchor", {"sample_from_anchor": False}),
        ("dflash-deepspec", {"sample_from_anchor": False}),
        ("dspark-deepspec", {"target_layer_ids": [2, 4, 6]}),
        ("dflash-speculators", {"aux_hidden_state_layer_ids": [0, 3, 5], "sample_from_anchor": True}),
        ("dspark-deepspec", {"target_layer_ids": [0, 2, 4], "dspark_block_size": 7}),  # which rules out the flip
        ("eagle3-deepspec", {"target_layer_ids": [-1, 0, 2, 3, 5]}),
        ("eagle3-speculators", {"eagle_aux_hidden_state_layer_ids": [2, 4, 7]}),
    ],
)
@pytest.mark.sampled(3)
def test_a_misread_drafter_is_noticed_and_the_probe_repairs_it(cli, make_llm, tmp_path, caplog, name, fault):
    drafter = altered(name, tmp_path / "drafter", **fault)
    make_llm(speculative_config={"speculative_model": drafter, "sa_config": {}}).generate(PROMPTS * 2, PARAMS)
    assert caplog.text.count(WARNING) == 1

    code, out, _ = cli("inspect", TARGET, "--draft", drafter, "--probe", "--max-tokens", 32)
    assert code == 0
    repaired = make_llm(**yaml.safe_load(out[out.index("speculative_config:") :]))
    assert accept_length(repaired.generate(PROMPTS, PARAMS)) > 0.95 * TRACES[name]["mean_accept_length"]


def test_branches_do_not_hide_a_misread_drafter(cli, make_llm, tmp_path, caplog):
    speculation = tree(
        "eagle3-original", 4, 10, target_layer_ids=[2, 4, 5], speculative_model=str(DATA / "eagle3-original")
    ).speculation
    make_llm(speculative_config=speculation).generate(PROMPTS, PARAMS)
    assert WARNING in caplog.text
    (tmp_path / "tree.yaml").write_text(yaml.safe_dump({"speculative_config": speculation}))
    _, out, _ = cli("inspect", TARGET, "--config", tmp_path / "tree.yaml", "--probe", "--json")
    assert json.loads(out)["probe"]["better"] == {"speculative_config": speculation | {"target_layer_ids": [1, 3, 4]}}


@pytest.mark.parametrize("mode", EVERY_MODE)
def test_a_sound_drafter_raises_no_warning(make_llm, caplog, mode):
    make_llm(EVERY_MODE[mode].target, speculative_config=EVERY_MODE[mode].speculation).generate(PROMPTS, PARAMS)
    assert WARNING not in caplog.text


def test_the_probe_leaves_a_sound_drafter_alone(cli):
    record = "write a note : quito rosa bell friday six white"
    code, out, _ = cli("inspect", TARGET, "--draft", DATA / "dspark-deepspec", "--probe", "-p", record, "--json")
    probe = json.loads(out)["probe"]
    (trial,) = probe["trials"]
    assert (code, probe["better"], len(trial["acceptance_by_position"])) == (0, None, 7)
    assert trial["accept_length"] > 4


def test_it_says_what_will_run_and_what_could_draft(cli):
    def report(*flags):
        found = json.loads(cli("inspect", TARGET, *flags, "--json")[1])
        return found, [found[key] for key in ("weights_format", "mode", "draft_format", "lookup_joins")]

    found, formats = report("--quantization", "int4")
    assert (formats, found["assumes"]) == (["int4", "SA", None, False], "--draft auto")
    assert found["suggested_drafts"] == ["lookup", "auto"]
    assert "nothing drafts" in found["runs"]

    found, formats = report("--draft", "self")
    assert formats == ["bfloat16", "Draft_Target", "int4", True]
    assert (found["assumes"], found["suggested_drafts"]) == (None, [])
    assert 4.5 / 16 * 0.9 < found["memory"]["draft_bytes"] / found["memory"]["target_bytes"] < 4.5 / 16 * 1.1
    assert report("--draft", "self", "--no-lookup")[1] == ["bfloat16", "Draft_Target", "int4", False]
    assert "contradicts" in cli("inspect", TARGET, "--draft", "lookup", "--no-lookup")[0]
    assert "contradicts" in cli("inspect", TARGET, "--draft", "auto", "--no-lookup")[0]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (TARGET, {}),
        (TARGET, {"speculative_config": {"speculative_model": "self"}, "kv_cache_config": {"dtype": "fp8"}}),
        (TARGET, {"device": "cuda", "dtype": "float32", "max_batch_size": 3, "batch_invariant": True}),
        (TARGET, {"backend_kernels": "reference", "disable_overlap_scheduler": True}),
        (MTP, {"speculative_config": {"decoding_type": "MTP"}}),
    ],
)
def test_a_plan_for_a_gpu_is_what_that_gpu_would_report(cli, monkeypatch, tmp_path, model, options):
    pytest.importorskip("triton")
    (tmp_path / "options.yaml").write_text(yaml.safe_dump(options))

    def report(*flags):
        found = json.loads(cli("inspect", model, "--config", tmp_path / "options.yaml", "--json", *flags)[1])
        del found["memory"]["program_bytes"]
        return found

    planned = report("--device-gb", 2)
    assert f"on the {options.get('backend_kernels', 'triton')} kernels" in planned["runs"]
    MetaGpu(monkeypatch, free_bytes=2 * 10**9)
    assert planned == report()


def test_a_plan_keeps_to_options_that_ask_for_the_cpu(cli, tmp_path):
    (tmp_path / "cpu.yaml").write_text("device: cpu")
    report = json.loads(cli("inspect", TARGET, "--config", tmp_path / "cpu.yaml", "--device-gb", 2, "--json")[1])
    assert "on the cpu" in report["runs"]
    assert report["memory"]["available_bytes"] == 2 * 10**9


def test_ranks_on_this_machine_share_its_memory(cli, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 8 * 10**9)
    report = json.loads(cli("inspect", TARGET, "--tp_size", 2, "--json")[1])
    assert report["memory"]["available_bytes"] == 4 * 10**9
