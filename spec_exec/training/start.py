"""`StartingPoint`: the drafter before its first step, which is a new one or the one given as `init`."""

import json
from collections.abc import Sequence

import torch
from torch import Tensor

from spec_exec.checkpoints.source import Checkpoint
from spec_exec.config.training import TrainArgs
from spec_exec.training import design
from spec_exec.training.data.answers import Answers
from spec_exec.training.data.states import StateCache
from spec_exec.training.data.teacher import Teacher
from spec_exec.training.drafter import files
from spec_exec.training.drafter.model import TrainableDrafter
from spec_exec.training.folder import RunFolder
from spec_exec.training.ranks import Ranks
from spec_exec.training.storage import write_text
from spec_exec.training.target import TargetSetup

_ANSWERS_FOR_SIZES = 16


class StartingPoint:
    """The plan of a drafter. Its taps are known at once, and the rest of a new one's shape from the answers."""

    def __init__(self, target: TargetSetup, recipe: design.Recipe, args: TrainArgs) -> None:
        design.check_sizes(args, target)
        self._target = target
        self._recipe = recipe
        self._args = args
        self._init = None
        self.taps = design.choose_taps(target.spec.num_layers)
        if args.init is not None:
            checkpoint = Checkpoint(args.init)
            spec = files.read_spec(checkpoint, target.checkpoint, target.spec)
            self._init = (checkpoint, spec)
            self.taps = spec.taps

    def estimate_parameters(self) -> int:
        if self._init is None:
            return design.estimate_parameters(self._target, self._recipe)
        _, spec = self._init
        fc = len(spec.taps) * spec.target_hidden_size * spec.decoder.hidden_size
        return fc + spec.decoder.layer_parameters + (spec.decoder.vocab_size + spec.draft_vocab_size) * spec.markov_rank

    def create_drafter(
        self, folder: RunFolder, answers: Answers, teacher: Teacher, cache: StateCache, ranks: Ranks
    ) -> TrainableDrafter:
        """Returns the drafter, and writes its config.json. A run that goes on keeps the one that it has."""
        embedding, head = teacher.tables()
        sizes = _feature_sizes(cache.get(answers.training[:_ANSWERS_FOR_SIZES]))  # [taps + 1, hidden]
        tap_sizes = sizes[:-1].square().mean(dim=1).sqrt().clamp(min=1e-6)
        tap_scales = torch.exp2(-tap_sizes.log2().round()).repeat_interleave(sizes.shape[1])

        if self._init is not None:
            checkpoint, spec = self._init
            _write_config(folder, checkpoint.config, ranks)
            drafter = files.load_drafter(checkpoint, spec, embedding, head)
            files.set_tap_scales(drafter, tap_scales)
            return drafter

        target = self._target
        given_size = self._args.draft_vocab_size
        token_ids = design.choose_vocabulary(answers.training, target.spec.vocab_size, self._recipe, given_size)
        _write_config(folder, design.new_config(target, self._recipe, answers.training, len(token_ids)), ranks)
        # The trainer reads the config as the engine will, so the two cannot take it differently.
        spec = files.read_spec(Checkpoint(str(folder.path)), target.checkpoint, target.spec)
        token_ids = design.choose_vocabulary(answers.training, len(head), self._recipe, spec.draft_vocab_size)
        drafter = TrainableDrafter(spec, files.target_tables(embedding, head, token_ids))
        final_state_sizes = sizes[-1] * target.logit_edits.scale  # the drafter's own logits get no scale
        drafter.initialise(torch.Generator().manual_seed(self._args.seed), final_state_sizes)
        drafter.tap_scales.copy_(tap_scales)
        return drafter


def _write_config(folder: RunFolder, config: dict[str, object], ranks: Ranks) -> None:
    if ranks.is_first and not folder.checkpoint.exists():
        # Other engines would run code that `auto_map` names, and the folder has none.
        kept = {key: value for key, value in config.items() if key != "auto_map"}
        write_text(folder.config, json.dumps(kept, indent=2) + "\n")
    ranks.wait()


def _feature_sizes(states: Sequence[Tensor]) -> Tensor:
    """Returns the RMS of each feature. A text's first state is left out: it is an attention sink, and far larger."""
    return torch.cat([each[1:] for each in states]).float().square().mean(dim=0).sqrt()
