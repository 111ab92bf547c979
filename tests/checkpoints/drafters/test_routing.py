"""From config.json alone to a mode and a variant."""

import json

import pytest
from safetensors.torch import load_file, save_file

from spec_exec import CheckpointError, ConfigError, DSparkVariant, MTPDecodingConfig
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.modes.registry import choose_mode

from conformance import MTP, read_config
from tiny_models import TARGET, copy_model

pytestmark = pytest.mark.usefixtures("no_weights_fetched")

V4 = {"model_type": "deepseek_v4", "architectures": ["DeepseekV4ForCausalLM"], "num_hidden_layers": 43}
PLAIN_V4 = V4 | {"num_nextn_predict_layers": 1}
DSPARK_KEYS = {"dspark_target_layer_ids": [40, 41, 42], "dspark_block_size": 5, "dspark_markov_rank": 256}
FLASH = PLAIN_V4 | DSPARK_KEYS | {"quantization_config": {"quant_method": "fp8"}}
REWRITTEN = {"model_type": "deepseek_mtp", "architectures": ["DeepSeekV4MTPModel"]}
K3 = {"architectures": ["K3DSparkModel"], "model_type": "k3_dspark"}
GEMMA4 = {"architectures": ["Gemma4DSparkModel"], "model_type": "gemma4_text", "markov_rank": 256}
QWEN3, DEEPSEEK_V4 = DSparkVariant.QWEN3, DSparkVariant.DEEPSEEK_V4


@pytest.fixture
def folder(tmp_path):
    def write(config, name="model"):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        return tmp_path / name

    return write


def choose(target=TARGET, **speculation):
    choice = choose_mode(speculation, Checkpoint(str(target)))
    return choice.config.decoding_type, choice.route and choice.route.variant


@pytest.mark.parametrize(
    ("config", "mode", "variant"),
    [
        (read_config("dspark-speculators"), "DSpark", QWEN3),
        (
            read_config("dspark-speculators") | {"architectures": ["DSparkSpeculator"], "speculators_model_type": None},
            "DSpark",
            QWEN3,
        ),
        (read_config("dflash-speculators"), "DFlash", None),
        (read_config("eagle3-speculators"), "Eagle3", None),
        (FLASH, "DSpark", DEEPSEEK_V4),
        (read_config("dspark-deepspec"), "DSpark", QWEN3),
        (read_config("dflash-deepspec"), "DFlash", QWEN3),
        ({"architectures": ["DSparkDraftModel"], "model_type": "qwen3"} | DSPARK_KEYS, "DSpark", QWEN3),
        (
            {"architectures": ["DSparkDraftModel"], "model_type": "qwen3", "dflash_config": {"markov_rank": 0}},
            "DFlash",
            QWEN3,
        ),
        (GEMMA4, "DSpark", DSparkVariant.GEMMA4),
        (GEMMA4 | {"markov_rank": 0}, "DFlash", DSparkVariant.GEMMA4),
        ({"architectures": ["DFlashDraftModel"], "model_type": "qwen3"}, "DFlash", None),
        (read_config("eagle3-deepspec"), "Eagle3", None),
        ({"architectures": ["Eagle3LlamaForCausalLM"]}, "Eagle3", None),
        (read_config("eagle3-original"), "Eagle3", None),
        (read_config("pard"), "PARD", None),
        (read_config("target"), "Draft_Target", None),
        (read_config("mtp-deepseek-v3"), "Draft_Target", None),  # its MTP layers are not this target's
    ],
)
def test_a_named_drafter(folder, config, mode, variant):
    assert choose(speculative_model=folder(config)) == (mode, variant)
    assert choose(speculative_model=folder(config), decoding_type=mode.upper()) == (mode, variant)


@pytest.mark.parametrize(
    ("config", "mode", "variant"),
    [
        (read_config("mtp-deepseek-v3"), "MTP", None),
        ({"model_type": "qwen3_5", "text_config": {"mtp_num_hidden_layers": 1}}, "MTP", None),
        (read_config("mtp-deepseek-v3") | {"num_nextn_predict_layers": 0}, "SA", None),
        (read_config("target"), "SA", None),
        (PLAIN_V4, "MTP", None),
        (FLASH | {"dspark_target_layer_ids": []}, "MTP", None),
        (FLASH, "DSpark", DEEPSEEK_V4),
        (FLASH | REWRITTEN, "DSpark", DEEPSEEK_V4),
        (V4 | {"num_hidden_layers": 7, "dspark_target_layer_ids": [1]}, "DSpark", DEEPSEEK_V4),
        *((FLASH | {"model_type": family}, "MTP", None) for family in ("deepseek_v3", "deepseek_v32", "qwen3_next")),
        (FLASH | REWRITTEN | {"model_type": "deepseek_v3"}, "MTP", None),
    ],
)
@pytest.mark.parametrize("name", ["model", "model-DSpark"])
def test_a_targets_own_drafter(folder, config, mode, variant, name):
    assert choose(folder(config, name)) == (mode, variant)


def test_the_name_is_the_last_resort(folder):
    assert choose(speculative_model=folder({"model_type": "qwen3"}, "a-dspark")) == ("DSpark", QWEN3)
    assert choose(speculative_model=folder({}, "b-DSpark")) == ("DSpark", DEEPSEEK_V4)
    assert choose(speculative_model=folder(read_config("pard"), "c-dspark")) == ("PARD", None)
    assert choose(speculative_model=folder({"model_type": "deepseek_v3"}, "d-dspark")) == ("Draft_Target", None)
    assert choose(speculative_model=folder({}, "e-dspark"), decoding_type="Draft_Target") == ("Draft_Target", None)


def test_k3_runs_only_on_request(folder):
    with pytest.raises(ConfigError, match="Set decoding_type: DSpark"):
        choose(speculative_model=folder(K3, "k3-dspark"))
    assert choose(speculative_model=folder(K3), decoding_type="DSpark") == ("DSpark", DSparkVariant.K3)


@pytest.mark.parametrize(
    ("config", "asked", "architecture"),
    [(PLAIN_V4, "MTP", "DeepSeekV4MTPModel"), (FLASH, "DSpark", "DSparkDraftModel"), (FLASH, None, "DSparkDraftModel")],
)
def test_deepseek_v4s_draft_architecture(folder, config, asked, architecture):
    assert choose_mode({"decoding_type": asked}, Checkpoint(str(folder(config)))).route.architecture == architecture
    assert DEEPSEEK_V4.value == "DSparkDraftModel"


@pytest.mark.parametrize("config", [FLASH, FLASH | REWRITTEN, FLASH | {"dspark_block_size": 6}])
@pytest.mark.parametrize("role", ["target", "both", "drafter"])
def test_mtp_is_refused_on_a_checkpoint_that_ships_dspark(make_llm, folder, config, role):
    target = folder(PLAIN_V4, "plain") if role == "drafter" else folder(config)
    speculation = MTPDecodingConfig(speculative_model=None if role == "target" else folder(config))
    with pytest.raises(
        ValueError, match=rf"ships a DSpark drafter.*dspark_block_size \({config['dspark_block_size']}\)"
    ):
        make_llm(target, speculative_config=speculation)


@pytest.mark.parametrize(
    ("name", "asked", "remedy"),
    [
        ("dspark-deepspec", "DFlash", "DSpark"),
        ("dspark-speculators", "Eagle3", "DSpark"),
        ("dflash-speculators", "DSpark", "DFlash"),
        ("eagle3-original", "Draft_Target", "Eagle3"),
        ("pard", "MTP", "PARD"),
        ("target", "Eagle3", "Draft_Target"),
    ],
)
def test_a_mode_that_contradicts_the_config(folder, name, asked, remedy):
    with pytest.raises(ConfigError, match=f"decoding_type is {asked}, but .* Set decoding_type: {remedy},"):
        choose(speculative_model=folder(read_config(name)), decoding_type=asked)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"speculators_model_type": "peagle"}, "speculators_model_type is peagle"),
        ({"architectures": ["DFlash2MoeModel"]}, "architectures names DFlash2MoeModel"),
        (FLASH | {"model_type": "deepseek_v41"}, "model_type deepseek_v41"),
    ],
)
def test_relatives_are_refused_by_name(make_llm, folder, config, message):
    with pytest.raises(CheckpointError, match=message):
        make_llm(speculative_config={"speculative_model": folder(config)})


def test_stripped_mtp_tensors_are_noticed_before_loading(tmp_path):
    path = copy_model(MTP, tmp_path / "stripped") / "model.safetensors"
    save_file({name: x.clone() for name, x in load_file(path).items() if ".layers.3." not in name}, path)
    assert choose(path.parent) == ("SA", None)
    with pytest.raises(ConfigError, match="MTP tensors were stripped"):
        choose(path.parent, decoding_type="MTP")
