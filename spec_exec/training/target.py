"""`TargetSetup`: the target as its config files describe it, and the options with which every stage loads it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from spec_exec.checkpoints.opening import open_checkpoint
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.target_spec import TargetSpec
from spec_exec.checkpoints.tokenizer import Tokenizer
from spec_exec.config.options import as_mapping
from spec_exec.config.training import TrainArgs
from spec_exec.errors import CheckpointError
from spec_exec.executor.startup.args import parse_args
from spec_exec.executor.startup.resolved_config import ResolvedConfig
from spec_exec.training.logit_edits import LogitEdits

# The defaults by device. The engine keeps the states of every position of every slot, so these bound its memory.
_MAX_SEQ_LEN = {"cpu": 1024, "cuda": 2048}
_MAX_BATCH_SIZE = {"cpu": 32, "cuda": 64}


@dataclass(frozen=True, kw_only=True)
class TargetSetup:
    """A target that a drafter can be trained for."""

    options: dict[str, Any]  # for `LLM`, as the user gave them
    checkpoint: Checkpoint
    spec: TargetSpec
    logit_edits: LogitEdits
    tokenizer: "Tokenizer | None"
    device: torch.device
    dtype: torch.dtype
    num_threads: int
    weight_bytes: int
    kv_bytes_per_token: int
    max_seq_len: int
    max_batch_size: int

    @classmethod
    def of(cls, args: TrainArgs, default_threads: int) -> Self:
        """Reads the target's config files, and refuses one that could not be served with a drafter."""
        options = args.llm_options | {"model": args.target}
        llm_args = parse_args(options)
        checkpoint = open_checkpoint(llm_args.model, llm_args.revision, llm_args.lora)
        resolved = ResolvedConfig.resolve(llm_args, checkpoint, choice=None)
        spec = resolved.spec
        problem = resolved.target.why_no_rollback
        if spec.streams > 1:
            problem = f"its hidden states are {spec.streams} residual streams, and the trainer reads only one"
        if problem is not None:
            raise CheckpointError(f"No drafter can be trained for {args.target}: {problem}. Try --draft auto.")

        device = llm_args.device
        return cls(
            options=options,
            checkpoint=checkpoint,
            spec=spec,
            logit_edits=LogitEdits.of(checkpoint, spec),
            tokenizer=resolved.tokenizer,
            device=resolved.kernels.device,
            dtype=resolved.kernels.dtype,
            num_threads=llm_args.num_threads or default_threads,
            weight_bytes=resolved.target_bytes,
            kv_bytes_per_token=resolved.page_bytes // llm_args.kv_cache_config.tokens_per_block,
            max_seq_len=llm_args.max_seq_len or min(spec.max_positions, _MAX_SEQ_LEN[device]),
            max_batch_size=llm_args.max_batch_size if "max_batch_size" in options else _MAX_BATCH_SIZE[device],
        )

    @property
    def weight_options(self) -> dict[str, str | None]:
        """The options that decide which weights the target has. A drafter should be served with the same."""
        lora = self.options.get("lora")
        return {
            "revision": self.options.get("revision"),
            "lora": lora and place(str(lora)),
            "quantization": self.options.get("quantization"),
        }

    def engine_options(self, speculative_config: object, max_batch_size: int | None = None) -> dict[str, Any]:
        """Returns the options of an engine that takes no more memory than its batch needs.

        It reuses no prefix: a cached one has no states, and would favour whoever is timed second.
        """
        batch_size = max_batch_size or self.max_batch_size
        own_cache = as_mapping(self.options.get("kv_cache_config") or {}, "kv_cache_config")
        return self.options | {
            "speculative_config": speculative_config,
            "num_threads": self.num_threads,
            "max_seq_len": self.max_seq_len,
            "max_batch_size": batch_size,
            "kv_cache_config": {"max_tokens": batch_size * self.max_seq_len}
            | own_cache
            | {"enable_block_reuse": False},
        }


def place(name: str) -> str:
    """Returns a hub id as it is, and a path in the one spelling that does not depend on the working directory."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name
