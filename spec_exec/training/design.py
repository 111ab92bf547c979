"""The sizes of a new drafter and of its training, from the target, the device, the budget and the answers."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.config.training import TrainArgs
from spec_exec.errors import ConfigError
from spec_exec.training.data.teacher import Answer
from spec_exec.training.target import TargetSetup, place

_NUM_TAPS = 4
_VOCABULARY_COVERAGE = 0.99  # of the answers' tokens
_WINDOW_COVERAGE = 0.9  # of the texts
_SPECULATORS_VERSION = "0.9.0"  # whose format is written


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults for one scale of work."""

    num_layers: int
    block_size: int
    mlp_ratio: int  # of the hidden size
    markov_rank: int
    max_draft_vocab_size: int
    max_tokens: int  # of an answer
    anchors_per_answer: int  # in one step; neighbours teach nearly the same, so few of many answers are better
    anchors_per_step: int
    learning_rate: float

    @classmethod
    def of(cls, target: TargetSetup, args: TrainArgs) -> Self:
        """Returns the recipe for a run, with the user's own choices in it."""
        is_gpu = target.device.type == "cuda"
        is_long = args.minutes >= 45
        is_deep = is_gpu and is_long and target.spec.num_layers >= 24
        learning_rate = 1e-3 if is_gpu else 5e-3
        if args.init is not None:
            learning_rate /= 5  # so as not to lose what the drafter knows
        return cls(
            num_layers=args.num_layers or (5 if is_deep else 3 if is_gpu else 2),
            block_size=args.block_size or (7 if is_gpu else 5 if is_long else 4),
            mlp_ratio=3 if is_gpu else 1,
            markov_rank=0 if args.kind == "dflash" else 256 if is_gpu else 128,
            max_draft_vocab_size=32768 if is_gpu else 8192,
            max_tokens=args.max_tokens or (1024 if is_gpu else 320),
            anchors_per_answer=128 if is_gpu else 64,
            anchors_per_step=args.anchors_per_step or (2048 if is_gpu else 768 if is_long else 512),
            learning_rate=args.learning_rate or learning_rate,
        )


def choose_taps(num_target_layers: int) -> tuple[int, ...]:
    """Returns taps that are evenly spaced up to the input of the last layer.

    Its output is left out, since engines disagree on whether that has had the final norm.
    """
    last = max(1, num_target_layers - 1)
    return tuple(sorted({ceil_div(last * step, _NUM_TAPS) for step in range(1, _NUM_TAPS + 1)}))


def choose_vocabulary(answers: Sequence[Answer], vocab_size: int, recipe: Recipe, given_size: int | None) -> Tensor:
    """Returns the ids that the drafter may draft, in order: the commonest, or all if leaving some out saves little."""
    counts = Counter(token for answer in answers for token in answer.reply)
    by_frequency = sorted(range(vocab_size), key=lambda token: -counts[token])
    size = given_size
    if size is None:
        covered = torch.tensor([counts[token] for token in by_frequency]).cumsum(0)
        num_needed = int((covered < _VOCABULARY_COVERAGE * counts.total()).sum()) + 1
        size = min(256 * ceil_div(num_needed, 256), recipe.max_draft_vocab_size)
        if size > vocab_size / 2:
            size = vocab_size
    return torch.tensor(sorted(by_frequency[:size]))


def check_sizes(args: TrainArgs, target: TargetSetup) -> None:
    if args.draft_vocab_size is not None and args.draft_vocab_size > target.spec.vocab_size:
        raise ConfigError(f"draft_vocab_size: the target has only {target.spec.vocab_size} tokens; lower it")


def estimate_parameters(target: TargetSetup, recipe: Recipe) -> int:
    """Returns about how many parameters a new drafter trains."""
    hidden_size = target.spec.hidden_size
    layer = (3 + 3 * recipe.mlp_ratio) * hidden_size**2
    markov = (target.spec.vocab_size + recipe.max_draft_vocab_size) * recipe.markov_rank
    return _NUM_TAPS * hidden_size**2 + recipe.num_layers * layer + markov


def new_config(target: TargetSetup, recipe: Recipe, answers: Sequence[Answer], draft_vocab_size: int) -> dict[str, Any]:
    """Returns the config.json of a new drafter, in the format of the speculators library."""
    is_dspark = recipe.markov_rank > 0
    algorithm = "dspark" if is_dspark else "dflash"
    config = {
        "architectures": ["DSparkDraftModel" if is_dspark else "DFlashDraftModel"],
        "speculators_model_type": algorithm,
        "speculators_version": _SPECULATORS_VERSION,
        "speculators_config": {
            "algorithm": algorithm,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": recipe.block_size}],
            "verifier": {
                "name_or_path": place(target.options["model"]),
                "architectures": target.checkpoint.config.get("architectures") or [],
            },
        },
        "dtype": "bfloat16",
        "aux_hidden_state_layer_ids": list(choose_taps(target.spec.num_layers)),
        # Other engines read DSpark's blocks as anchor-first and DFlash's as fill-in, which is one position wider.
        "sample_from_anchor": is_dspark,
        "block_size": recipe.block_size if is_dspark else recipe.block_size + 1,
        "mask_token_id": _unused_token(answers, target.spec.vocab_size),
        "draft_vocab_size": draft_vocab_size,
        "sliding_window_non_causal": True,
        "transformer_layer_config": _layer_config(target, recipe, _window(answers)),
    }
    if is_dspark:
        config["markov_rank"] = recipe.markov_rank
        config["markov_head_type"] = "vanilla"
        config["enable_confidence_head"] = True
        config["confidence_head_with_markov"] = True
    return config


def _layer_config(target: TargetSetup, recipe: Recipe, window: int) -> dict[str, Any]:
    hidden_size = target.spec.hidden_size
    head_dim = 128 if hidden_size >= 2048 else 64 if hidden_size >= 256 else 32
    num_heads = max(1, hidden_size // head_dim)
    group_size = next(size for size in (4, 3, 2, 1) if num_heads % size == 0)  # the query heads for one of KV
    return {
        "model_type": "qwen3",
        "vocab_size": target.spec.vocab_size,
        "hidden_size": hidden_size,
        "intermediate_size": recipe.mlp_ratio * hidden_size,
        "num_hidden_layers": recipe.num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_heads // group_size,
        "head_dim": head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": target.spec.max_positions,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
        "layer_types": ["sliding_attention"] * recipe.num_layers,
        "use_sliding_window": True,
        "sliding_window": window,
        "tie_word_embeddings": False,
    }


def _window(answers: Sequence[Answer]) -> int:
    """Returns how far back the drafter attends. It goes no further than it will have learnt to, however long a text."""
    lengths = sorted(len(answer.tokens) for answer in answers)
    return 64 * ceil_div(lengths[math.floor(_WINDOW_COVERAGE * len(lengths))], 64)


def _unused_token(answers: Sequence[Answer], vocab_size: int) -> int:
    """Returns the rarest token in the answers, to serve as the mask.

    The lowest id wins, since the highest may only pad the table, and have an embedding of zeros.
    """
    counts = Counter(token for answer in answers for token in answer.tokens)
    return min(range(vocab_size), key=counts.__getitem__)
