"""Writes what goes with an exported drafter: its model card, its report and the plot of its training."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from spec_exec.checkpoints.drafters.block import BlockSpec
from spec_exec.training.folder import RunFolder
from spec_exec.training.report import CurvePoint, TrainingReport
from spec_exec.training.storage import write_atomically, write_json, write_text

logger = logging.getLogger(__name__)

_SIGNATURE = "\n<!-- Written by spec-exec train, format 1: "


def write_results(folder: RunFolder, report: TrainingReport, spec: BlockSpec) -> None:
    write_json(folder.report, asdict(report), indent=2)
    if find_spec("matplotlib") is None:
        logger.warning("The curve is only in %s. To have it plotted, install the extra `plot`.", folder.report)
    else:
        write_atomically(folder.curve, lambda path: _plot(report.curve, path))
    if folder.card.exists() and _is_edited(folder.card.read_text("utf-8", errors="replace")):
        logger.warning("%s has been edited, and is kept. The new figures are in %s.", folder.card, folder.report.name)
    else:
        write_text(folder.card, _signed(_card(folder, report, spec)))


def _signed(card: str) -> str:
    """Returns a card with a last line that holds its digest, as a comment."""
    return f"{card}{_SIGNATURE}{hashlib.sha256(card.encode()).hexdigest()[:16]} -->\n"


def _is_edited(signed_card: str) -> bool:
    return _signed(signed_card.partition(_SIGNATURE)[0]) != signed_card


def _card(folder: RunFolder, report: TrainingReport, spec: BlockSpec) -> str:
    kind = "DSpark" if spec.markov_rank else "DFlash"
    # The hub takes only one of its own ids as a base model.
    base_model = "" if Path(report.target).exists() else f"base_model: {json.dumps(report.target)}\n"
    taps = ", ".join(map(str, spec.taps))
    parameters = f"{report.num_parameters / 1e6:.1f} million"
    findings = "\n".join(f"- {line}" for line in report.findings())
    curve = f"\n![Loss and accept length during training]({folder.curve.name})\n" if folder.curve.exists() else ""
    return f"""---
{base_model}tags: [speculative-decoding, {kind.lower()}]
---

# A {kind} drafter for {report.target}

It guesses the next tokens of its target, which then checks them. It changes no output, and is of no use on its own.

```sh
{report.serve_command(folder.path.name)}
```

## Results

{findings}

They were measured on: {report.device}.
Decoding was greedy. The same prompts chose the best of {len(report.curve)} checkpoints.

## Training

`spec-exec train` took {report.minutes:.0f} minutes.
The target wrote {report.num_answers} answers of {report.num_tokens} tokens in all.
This is the drafter after {report.best_step} steps on them.

| Layers | Drafts | Draft vocabulary | Target's hidden states that it reads | Trained parameters |
|---|---|---|---|---|
| {spec.decoder.num_layers} | {spec.gamma} | {spec.draft_vocab_size} | {taps} | {parameters} |
{curve}
It may hold rows of the target's head, so the target's licence applies. The folder `training/` has the prompts and the
answers as token ids. Serving does not need it: leave it out when you share the drafter.
"""


def _plot(curve: Sequence[CurvePoint], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    losses, lengths = figure.subplots(1, 2)
    trained = [point for point in curve if point.training_loss is not None]  # the first would dwarf the others
    steps = [point.step for point in trained]
    losses.plot(steps, [point.training_loss for point in trained], marker=".", label="training")
    losses.plot(steps, [point.held_out_loss for point in trained], marker=".", label="held out")
    losses.set(title="Loss", xlabel="step")
    losses.legend()
    lengths.plot([point.step for point in curve], [point.accept_length for point in curve], marker=".", color="C1")
    lengths.set(title="Accept length, held out", xlabel="step")
    figure.savefig(path, format="png", dpi=100)
