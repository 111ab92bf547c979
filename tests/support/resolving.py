"""Start-up without weights, which is all that a test of options needs."""

from spec_exec.checkpoints.opening import open_checkpoint
from spec_exec.executor.startup.args import parse_args
from spec_exec.executor.startup.resolved_config import ResolvedConfig
from spec_exec.executor.startup.summary import RunSummary
from spec_exec.modes.registry import choose_mode

from tiny_models import TARGET


def resolve(speculation, model=TARGET, **options):
    args = parse_args({"model": model, "speculative_config": speculation, "skip_tokenizer_init": True} | options)
    checkpoint = open_checkpoint(args.model)
    return ResolvedConfig.resolve(args, checkpoint, choose_mode(args.speculative_config, checkpoint))


def summary(speculation, model=TARGET, **options):
    return RunSummary.of(resolve(speculation, model, **options))
