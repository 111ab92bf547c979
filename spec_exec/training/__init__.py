"""Trains a DSpark or DFlash drafter for a target. docs/training.md is the manual.

    data/      prompts -> the engine's answers, and the hidden states that it computed for them
    design.py  the drafter's sizes, from the target, the device, the budget and the answers
    drafter/   the drafter in plain torch, and its checkpoint, which is all that it shares with inference
    trainer.py steps, evaluations and checkpoints
    verdict.py the export's accept length and speed, in the real engine

run.py takes a run through these, in this order.
"""

from spec_exec.config.training import TrainArgs
from spec_exec.errors import StorageError, TrainingError
from spec_exec.training.report import TrainingReport
from spec_exec.training.run import train

__all__ = ["StorageError", "TrainArgs", "TrainingError", "TrainingReport", "train"]
