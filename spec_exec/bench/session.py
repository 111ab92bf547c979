"""Conducts a whole run: loads the contenders, races them at each concurrency, and builds the report."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from spec_exec.bench import machine
from spec_exec.bench.contender import Contender
from spec_exec.bench.names import SPECULATIVE, check_names, fixed_name, plain_names
from spec_exec.bench.race import Turn, race, warm_up
from spec_exec.bench.report import Report
from spec_exec.bench.summary import Summary, summarise
from spec_exec.bench.workload import Workload
from spec_exec.config.options import as_mapping
from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.errors import ConfigError, SpecExecError

# The executor is slow to import, and a run against servers needs none of it. Methods import it when they load a model.
if TYPE_CHECKING:
    from spec_exec.executor import PyExecutor

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_BANDWIDTH_SAMPLES = 10


class Session(ExitStack):
    """A set of contenders, and the executors behind them, which are shut down when the `with` block ends.

    The first of `contenders` is the baseline, with which all others are compared.
    """

    def __init__(self) -> None:
        super().__init__()
        self.contenders: list[Contender] = []

        # `load` fills in the rest, which describes the model in this process.
        self.vocab_size: int | None = None
        self._lacks_chat_template = False
        self._num_model_copies = 0
        self._start_up_seconds: float | None = None
        self._bandwidth: machine.Bandwidth | None = None
        self._streamed_bytes: dict[str, int] = {}  # by contender: the target's weights that one request's step reads

    def load(
        self,
        options: dict[str, Any],
        *,
        control: bool = False,
        fixed_lengths: Sequence[int] = (),
        reuse_prefixes: bool = False,
    ) -> None:
        """Loads a model, and adds contenders for plain decoding and, if `options` has a drafter, for speculation.

        `control` adds plain decoding a second time, and `fixed_lengths` adds those draft lengths without the planner.
        All share one copy of the model where they can.
        """
        started = time.perf_counter()
        options = options if reuse_prefixes else _without_prefix_cache(options)
        executor = self._start_executor(options)
        self._start_up_seconds = time.perf_counter() - started
        self.vocab_size = executor.vocab_size
        self._lacks_chat_template = not getattr(executor.tokenizer, "chat_template", None)

        added = self._plain_contenders(options, executor, control)
        added += self._speculative_contenders(options, executor, fixed_lengths)
        self.contenders += added
        self._start_bandwidth_meter(executor, added)

    def load_variant(self, name: str, options: dict[str, Any], *, reuse_prefixes: bool = False) -> None:
        """Loads one more copy of a model, after `load`, and adds one contender that runs as `options` say."""
        from spec_exec.bench.local import LocalContender

        try:
            executor = self._start_executor(options if reuse_prefixes else _without_prefix_cache(options))
        except SpecExecError as error:
            raise ConfigError(f"--variant {name} cannot run. {error}") from None
        self.contenders.append(LocalContender(name, executor, **_drafter_facts(executor)))
        self.vocab_size = min(self.vocab_size or executor.vocab_size, executor.vocab_size)
        if self._bandwidth is not None and executor.kernels_name.startswith("cpu"):
            self._streamed_bytes[name] = executor.streamed_bytes

    def put_first(self, name: str) -> None:
        """Makes the contender of that name the baseline."""
        names = [contender.name for contender in self.contenders]
        check_names(names, baseline=name)
        self.contenders.insert(0, self.contenders.pop(names.index(name)))

    def run(self, workload: Workload, concurrencies: Sequence[int], rounds: int) -> Report:
        """Races the contenders at each concurrency, over `rounds` passes of the workload."""
        workload = self._adapt_to_model(workload)
        report = self._empty_report(workload, rounds)
        warm_up(self.contenders, workload)
        self._race_into(report, workload, concurrencies, rounds)
        self._add_footprint(report)
        return report

    def _start_executor(self, options: dict[str, Any]) -> "PyExecutor":
        """Loads one more copy of the model. It streams every token, so that the first and the last can be timed."""
        from spec_exec.executor import PyExecutor

        self._num_model_copies += 1
        return self.enter_context(PyExecutor(options | {"stream_interval": 1}))

    def _plain_contenders(self, options: dict[str, Any], executor: "PyExecutor", control: bool) -> list[Contender]:
        from spec_exec.bench.local import LocalContender

        if executor.drafter_always_runs:
            # This drafter works even for a request that wants no drafts, and plain decoding must not pay for that.
            executor = self._start_executor(options | {"speculative_config": None})
        return [LocalContender(name, executor, max_draft_len=0) for name in plain_names(control)]

    def _speculative_contenders(
        self, options: dict[str, Any], executor: "PyExecutor", fixed_lengths: Sequence[int]
    ) -> list[Contender]:
        from spec_exec.bench.local import LocalContender

        config = executor.args.speculative_config
        if not isinstance(config, DecodingBaseConfig):
            return []
        contenders: list[Contender] = [LocalContender(SPECULATIVE, executor, **_drafter_facts(executor))]

        if fixed_lengths:
            longest = max(fixed_lengths)
            # This starts from the given config, so lookup joins only if it was asked for.
            given = options["speculative_config"]
            changes = {"adaptive": False, "max_draft_len": longest}
            fixed_config = (
                given.model_copy(update=changes) if isinstance(given, DecodingBaseConfig) else given | changes
            )
            try:
                fixed_executor = self._start_executor(options | {"speculative_config": fixed_config})
            except SpecExecError as error:
                raise ConfigError(f"--fixed cannot run {longest} drafts. Lower it. {error}") from None
            for length in fixed_lengths:
                facts = _drafter_facts(fixed_executor) | {"most_drafts": length}
                contenders.append(LocalContender(fixed_name(length), fixed_executor, max_draft_len=length, **facts))
        return contenders

    def _start_bandwidth_meter(self, executor: "PyExecutor", contenders: Sequence[Contender]) -> None:
        """Prepares to measure the read bandwidth, if the model runs on the C++ kernels and there is memory to spare."""
        if executor.streamed_bytes and executor.kernels_name.startswith("cpu") and machine.Bandwidth.fits():
            self._streamed_bytes = {contender.name: executor.streamed_bytes for contender in contenders}
            num_threads = (executor.args.num_threads or 1) * executor.args.tensor_parallel_size
            self._bandwidth = machine.Bandwidth(num_threads)
            self.callback(self._bandwidth.close)

    def _adapt_to_model(self, workload: Workload) -> Workload:
        """Returns the workload, with raw prompts in place of chats if the model has no chat template."""
        has_chats = any(item.is_chat for item in workload.items)
        if self._lacks_chat_template and has_chats and not workload.template_kwargs:
            logger.warning("The model has no chat template, so the prompts are sent as they are.")
            return replace(workload, items=[replace(item, is_chat=False) for item in workload.items])
        return workload

    def _empty_report(self, workload: Workload, rounds: int) -> Report:
        """Returns a report that describes the run, and has no results yet."""
        check_names([contender.name for contender in self.contenders])
        facts_by_name = {contender.name: contender.facts for contender in self.contenders}
        return Report(
            machine=machine.describe(),
            workload={
                "name": workload.name,
                "prompts": len(workload.items),
                "temperature": workload.temperature,
                "rounds": rounds,
                "extra_fields": workload.extra_fields,
                "shares_prefix": workload.primer is not None,
            },
            contenders=facts_by_name,
        )

    def _race_into(self, report: Report, workload: Workload, concurrencies: Sequence[int], rounds: int) -> None:
        """Runs a race at each concurrency, and adds its summaries and the read bandwidth to `report`."""
        num_requests = len(concurrencies) * rounds * len(workload.items) * len(self.contenders)
        bandwidth = self._bandwidth if 1 in concurrencies else None  # only a lone request is compared with it
        next_sample_at = -math.inf

        with tqdm(desc="Measuring", total=num_requests, unit="request", leave=False, disable=None) as progress:

            def after_turn(turn: Turn) -> None:
                nonlocal next_sample_at
                progress.update(len(turn.items))
                if bandwidth is not None and time.monotonic() > next_sample_at:
                    bandwidth.sample()
                    report.read_bytes_per_second = bandwidth.bytes_per_second
                    next_sample_at = time.monotonic() + _SECONDS_BETWEEN_BANDWIDTH_SAMPLES

            for concurrency in concurrencies:
                turns_by_name = race(self.contenders, workload, concurrency, rounds, after_turn=after_turn)
                baseline = turns_by_name[self.contenders[0].name]
                for name, turns in turns_by_name.items():
                    report.results.append(summarise(name, concurrency, turns, baseline))

    def _add_footprint(self, report: Report) -> None:
        """Adds what the model in this process took: start-up time, memory, and its share of the read bandwidth."""
        if self._start_up_seconds is not None:
            report.start_up_seconds = self._start_up_seconds
            report.peak_memory_bytes = machine.peak_memory()
            report.model_copies = self._num_model_copies
        if report.read_bytes_per_second:
            for result in report.results:
                result.bandwidth_share = self._bandwidth_share(result, report.read_bytes_per_second)

    def _bandwidth_share(self, result: Summary, read_bytes_per_second: float) -> float | None:
        """Returns the fraction of the read bandwidth at which a lone request streamed the target's weights."""
        bytes_per_step = self._streamed_bytes.get(result.contender)
        if result.concurrency != 1 or not bytes_per_step or not result.decode_tokens_per_second:
            return None
        steps_per_second = result.decode_tokens_per_second / (result.tokens_per_step or 1)
        return bytes_per_step * steps_per_second / read_bytes_per_second


def _without_prefix_cache(options: dict[str, Any]) -> dict[str, Any]:
    """Turns the prefix cache off, unless the options turn it on. It would fill with pages that nobody asks for."""
    cache_options = as_mapping(options.get("kv_cache_config") or {}, "kv_cache_config")
    return options | {"kv_cache_config": {"enable_block_reuse": False} | cache_options}


def _drafter_facts(executor: "PyExecutor") -> dict[str, Any]:
    """Returns how the report describes an executor's drafter. There are no facts if it has none."""
    config = executor.args.speculative_config
    if not isinstance(config, DecodingBaseConfig):
        return {}
    facts = config.model_dump(include={"decoding_type", "speculative_model", "adaptive"})
    facts["most_drafts"] = config.max_draft_len
    facts["draft_format"] = executor.summary.draft_format
    facts["lookup_joins"] = executor.summary.lookup_joins
    return facts
