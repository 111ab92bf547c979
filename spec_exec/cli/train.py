"""The `spec-exec train` command: declares its flags, runs the training, and prints the verdict."""

import logging
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from spec_exec.cli import shared_flags as flags
from spec_exec.cli.options import DrafterFlags, File, Integer, Panel, Real, Text, json_object, llm_options
from spec_exec.cli.terminal import announce_loading, escape_controls, print_status
from spec_exec.config.training import TrainArgs

_data = Panel("Data").flag
_drafter = Panel("Drafter").flag
_budget = Panel("Budget").flag

_TARGET_OPTIONS = ("revision", "lora", "dtype", "quantization", "device", "num_threads", "max_seq_len")
_INTERRUPTED = 130


def train(
    context: typer.Context,
    target: Annotated[str, Argument(help="The model to draft for: a checkpoint folder or a hub id.")],
    out: Annotated[Path, Option(help="The folder for the drafter. An interrupted run in it goes on.")],
    # Data
    dataset: Annotated[File, _data("dataset", "Prompts, as for bench or batch. Else the target writes some.")] = None,
    answers_from: Annotated[File, _data("answers-from", "An earlier --out, whose answers are used again.")] = None,
    num_prompts: Annotated[Integer, _data("num-prompts", "The most prompts to answer.")] = None,
    max_tokens: Annotated[Integer, _data("max-tokens", "The most tokens in an answer.")] = None,
    temperature: Annotated[Real, _data("temperature", "Of the answers; by default 0.")] = None,
    seed: Annotated[Integer, _data("seed", "Of the first weights, the batches and any sampling.")] = None,
    # Drafter
    init: Annotated[Text, _drafter("init", "A DSpark or DFlash drafter to adapt.")] = None,
    kind: Annotated[Text, _drafter("kind", "dspark, or dflash for one without the two heads.")] = None,
    num_layers: Annotated[Integer, _drafter("num-layers", "Its depth.")] = None,
    block_size: Annotated[Integer, _drafter("block-size", "The drafts that one pass makes.")] = None,
    draft_vocab_size: Annotated[Integer, _drafter("draft-vocab-size", "It drafts only the commonest tokens.")] = None,
    # Budget
    minutes: Annotated[Real, _budget("minutes", "For the whole command; by default 30.")] = None,
    steps: Annotated[Integer, _budget("steps", "Train for so many steps, however long they take.")] = None,
    cache_gb: Annotated[Real, _budget("cache-gb", "Disk for hidden states; the rest is computed again.")] = None,
    learning_rate: Annotated[Real, _budget("learning-rate", "At its peak.")] = None,
    anchors_per_step: Annotated[Integer, _budget("anchors-per-step", "The batch; fewer need less memory.")] = None,
    # Model
    chat_template_kwargs: flags.TemplateKwargs = None,
    config: flags.Config = None,
    revision: flags.Revision = None,
    lora: flags.Lora = None,
    dtype: flags.Dtype = None,
    quantization: flags.Quantization = None,
    device: flags.Device = None,
    num_threads: flags.NumThreads = None,
    max_seq_len: flags.MaxSeqLen = None,
) -> None:
    """Train a DSpark drafter for a model, and measure it in the engine."""
    given = {name: value for name, value in context.params.items() if value is not None}
    options = {name: value for name, value in given.items() if name in TrainArgs.model_fields}
    options["chat_template_kwargs"] = json_object("--chat-template-kwargs", chat_template_kwargs)
    target_flags = {name: given.get(name) for name in _TARGET_OPTIONS}
    options["llm_options"] = llm_options(config, DrafterFlags(), **target_flags)
    TrainArgs(**options)  # a mistake in the flags need not wait for torch

    announce_loading(target)
    from spec_exec import training

    logging.getLogger("spec_exec.training").setLevel(logging.INFO)
    try:
        report = training.train(**options)
    except KeyboardInterrupt:
        print_status("Interrupted. The same command goes on from the last save.")
        raise typer.Exit(_INTERRUPTED) from None
    if report is not None:
        command = report.serve_command(str(out))
        print(escape_controls("\n".join([*report.findings(), f"To serve it: {command}"])))
