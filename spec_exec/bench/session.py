"""A whole run: the contenders, a race at each concurrency, and the report."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from tqdm.auto import tqdm

from spec_exec.bench import machine
from spec_exec.bench.contender import Contender
from spec_exec.bench.race import Turn, race, warm_up
from spec_exec.bench.report import Report
from spec_exec.bench.summary import summarise
from spec_exec.bench.workload import Workload
from spec_exec.config.options import as_mapping
from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.errors import ConfigError, SpecExecError

logger = logging.getLogger(__name__)

_SECONDS_PER_SAMPLE = 10  # of the bandwidth


class Session(ExitStack):
    """The first contender is the baseline."""

    def __init__(self) -> None:
        super().__init__()
        self.contenders: list[Contender] = []
        self.vocab_size: int | None = None
        self._lacks_chat_template = False
        self._num_copies = 0
        self._start_up_seconds: float | None = None
        self._bandwidth: machine.Bandwidth | None = None
        self._streamed_bytes: dict[str, int] = {}  # in a step of one request, by contender

    def load(
        self, options: dict[str, Any], *, control: bool = False, fixed_lengths: Sequence[int] = (), reuse: bool = False
    ) -> None:
        """Adds plain decoding, and speculation if there is any. All share one copy of the model where they can."""
        started = time.perf_counter()
        from spec_exec.bench.local import Local  # slow, and a run against servers needs none of it
        from spec_exec.executor import PyExecutor

        if not reuse:  # the cache would only fill up with pages that nobody asks for
            cache = as_mapping(options.get("kv_cache_config") or {}, "kv_cache_config")
            options = options | {"kv_cache_config": {"enable_block_reuse": False} | cache}

        def start(**changes: Any) -> PyExecutor:
            self._num_copies += 1
            return self.enter_context(PyExecutor(options | changes | {"stream_interval": 1}))

        executor = start()
        self._start_up_seconds = time.perf_counter() - started
        config = executor.args.speculative_config
        plain = start(speculative_config=None) if executor.drafter_always_runs else executor
        added = [Local(name, plain, 0) for name in ["plain", "plain again"][: 1 + control]]
        if isinstance(config, DecodingBaseConfig):
            facts = config.model_dump(include={"decoding_type", "speculative_model", "adaptive"})
            added.append(Local("speculative", executor, **facts, most_drafts=config.max_draft_len))
            if fixed_lengths:
                fixed = config.model_copy(update={"adaptive": False, "max_draft_len": max(fixed_lengths)})
                try:
                    second = start(speculative_config=fixed)
                except SpecExecError as error:
                    raise ConfigError(f"--fixed cannot run {max(fixed_lengths)} drafts. Lower it. {error}") from None
                added += [Local(f"fixed {length}", second, length) for length in fixed_lengths]
        self.contenders += added
        self._lacks_chat_template = not getattr(executor.tokenizer, "chat_template", None)
        self.vocab_size = executor.vocab_size
        streamed = executor.streamed_bytes
        if streamed and executor.kernels_name.startswith("cpu") and machine.Bandwidth.fits():
            self._streamed_bytes = {contender.name: streamed for contender in added}
            self._bandwidth = machine.Bandwidth((executor.args.num_threads or 1) * executor.args.tensor_parallel_size)
            self.callback(self._bandwidth.close)

    def run(self, workload: Workload, concurrencies: Sequence[int], rounds: int) -> Report:
        if self._lacks_chat_template and not workload.template_kwargs and any(item.is_chat for item in workload.items):
            logger.warning("The model has no chat template, so the prompts are sent as they are.")
            workload = replace(workload, items=[replace(item, is_chat=False) for item in workload.items])
        facts = {contender.name: contender.facts for contender in self.contenders}
        if len(facts) < len(self.contenders):
            raise ConfigError("Two contenders have the same name. Name each server, as in --url NAME=URL.")
        load = {"name": workload.name, "prompts": len(workload.items), "temperature": workload.temperature}
        settings = {"rounds": rounds, "extra_fields": workload.extra_fields, "shares_prefix": bool(workload.primer)}
        report = Report(machine.describe(), load | settings, facts)
        warm_up(self.contenders, workload)
        total = len(concurrencies) * rounds * len(workload.items) * len(facts)
        sampled_at = -float("inf")

        def after_turn(contender: Contender, turn: Turn) -> None:
            nonlocal sampled_at
            progress.update(len(turn.items))
            if self._bandwidth and 1 in concurrencies and time.monotonic() > sampled_at + _SECONDS_PER_SAMPLE:
                self._bandwidth.sample()
                sampled_at = time.monotonic()
                report.read_bytes_per_second = self._bandwidth.bytes_per_second

        with tqdm(desc="Measuring", total=total, unit="request", leave=False, disable=None) as progress:
            for concurrency in concurrencies:
                turns = race(self.contenders, workload, concurrency, rounds, after_turn)
                baseline = turns[self.contenders[0].name]
                report.results += [summarise(name, concurrency, own, baseline) for name, own in turns.items()]
        self._add_footprint(report)
        return report

    def _add_footprint(self, report: Report) -> None:
        if self._start_up_seconds is not None:
            report.start_up_seconds = self._start_up_seconds
            report.peak_memory_bytes = machine.peak_memory()
            report.model_copies = self._num_copies
        for result in report.results:
            streamed = self._streamed_bytes.get(result.contender)
            speed = result.decode_tokens_per_second
            if result.concurrency == 1 and streamed and speed and report.read_bytes_per_second:
                result.bandwidth_share = streamed * speed / (result.tokens_per_step or 1) / report.read_bytes_per_second
