"""`spec-exec inspect`: how a target and its drafter would be run, and on request how well that works."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import yaml
from typer import Argument, Option

from spec_exec.cli.options import flag, json_object, llm_options
from spec_exec.errors import ConfigError, InsufficientMemoryError, SpecExecError
from spec_exec.host import format_bytes

if TYPE_CHECKING:
    from spec_exec.executor.startup.resolved_config import ResolvedConfig

REPORT_VERSION = 1


def inspect(
    model: Annotated[str, Argument(help="The target: a checkpoint folder or a hub id.")],
    draft: Annotated[str | None, flag("draft", "A drafter of any kind; by default, the target's own.", "Model")] = None,
    config: Annotated[Path | None, flag("config", "A YAML file.", "Model", "--extra_llm_api_options")] = None,
    max_draft_len: Annotated[int | None, flag("max-draft-len", "Drafts per step.", "Model")] = None,
    revision: Annotated[str | None, flag("revision", "A branch, tag or commit.", "Model", "--hf_revision")] = None,
    dtype: Annotated[str | None, flag("dtype", "auto, bfloat16, float16 or float32.", "Model")] = None,
    quantization: Annotated[str | None, flag("quantization", "int8.", "Model")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    probe: Annotated[bool, flag("probe", "Load the weights, and measure acceptance by position.", "Probe")] = False,
    prompt: Annotated[
        list[str] | None, flag("prompt", "In place of the built-in ones; repeatable.", "Probe", "-p")
    ] = None,
    max_tokens: Annotated[int | None, flag("max-tokens", "For each prompt; by default 64.", "Probe")] = None,
    raw: Annotated[bool, flag("raw", "Do not apply the chat template.", "Probe")] = False,
    chat_template_kwargs: Annotated[str | None, flag("chat-template-kwargs", "As JSON.", "Probe")] = None,
) -> None:
    """Show how a target and its drafter are read, or why they are refused. Fetches no weights without --probe."""
    report: dict[str, Any] = {"version": REPORT_VERSION, "target": model}
    shown = {"version"}

    def show() -> None:
        if not as_json:
            for key in [key for key in report if key not in shown]:
                shown.add(key)
                print(_PRINTERS.get(key, _line)(key, report[key]), flush=True)

    try:
        if not probe and (prompt or raw or max_tokens is not None or chat_template_kwargs):
            raise ConfigError("--prompt, --max-tokens, --raw and --chat-template-kwargs need --probe. Add it.")
        template_kwargs = json_object("--chat-template-kwargs", chat_template_kwargs)
        if raw and template_kwargs:
            raise ConfigError("--chat-template-kwargs has no effect with --raw. Remove one of the two.")
        options = llm_options(
            config,
            draft,
            max_draft_len,
            auto=True,
            model=model,
            revision=revision,
            dtype=dtype,
            quantization=quantization,
        )
        resolved = _describe(options, report)
        show()
        if probe:
            from spec_exec.cli.probe import Workload, run_probe

            workload = Workload(prompt, 64 if max_tokens is None else max_tokens, None if raw else template_kwargs)
            report["probe"] = run_probe(options, resolved, workload)
    except SpecExecError as error:
        report["error"] = str(error)
        shown.add("error")
        raise
    finally:
        show()
        if as_json:
            json.dump(report, sys.stdout, indent=2)
            print()


def _describe(options: dict[str, Any], report: dict[str, Any]) -> "ResolvedConfig":
    """Fills in `report` step by step, so that a refusal comes with all that was found before it."""
    from spec_exec.checkpoints.source import Checkpoint  # slow, so only once the command line has passed
    from spec_exec.checkpoints.tokenizer import has_tokenizer
    from spec_exec.executor.startup.args import parse_args
    from spec_exec.executor.startup.resolved_config import ResolvedConfig
    from spec_exec.modes.registry import choose_mode

    args = parse_args(options)
    checkpoint = Checkpoint(args.model, args.revision)
    choice = choose_mode(args.speculative_config, checkpoint)
    assert choice is not None
    route = choice.route
    report.update(
        draft=route and route.checkpoint.name,
        mode=choice.config.decoding_type,
        variant=route.variant.name if route and route.variant else None,
        draft_architecture=route and route.architecture,
    )
    if args.tokenizer is None and not has_tokenizer(checkpoint):  # config.json alone is enough
        args = args.model_copy(update={"skip_tokenizer_init": True})
    resolved = ResolvedConfig.resolve(args, checkpoint, choice)
    needs = resolved.needs
    page_size = args.kv_cache_config.tokens_per_block
    report.update({"convention": None, "gamma": None} | (resolved.mode.describe() if resolved.mode else {}))
    limits = resolved.sampler_args(resolved.spec.max_positions)
    report.update(
        target_runs_on=resolved.target.runs_on,
        max_draft_len=needs.max_draft_len,
        taps=list(needs.taps),
        target_layer_ids=[tap - 1 for tap in needs.taps],
        draft_width=needs.draft_width,
        wire_width=limits.wire_width,
        accepted_width=limits.accepted_width,
    )
    try:
        (capacity := resolved.capacity()).announce()
        pool_bytes = capacity.num_pages * resolved.page_bytes
    except InsufficientMemoryError:  # it may well be meant for another machine
        pool_bytes = None
    report["memory"] = {
        "target_bytes": resolved.target_bytes,
        "draft_bytes": needs.weight_bytes,
        "kv_bytes_per_token": resolved.page_bytes // page_size,
        "kv_pool_bytes": pool_bytes,
        "available_bytes": resolved.available_bytes(),
    }
    return resolved


def _line(key: str, value: object) -> str:
    return f"{key.replace('_', ' '):<20}{'-' if value in (None, []) else value}"


def _memory_lines(_: str, memory: dict[str, Any]) -> str:
    target, draft, available = (format_bytes(memory[f"{part}_bytes"]) for part in ("target", "draft", "available"))
    pool = memory["kv_pool_bytes"]
    lines = {
        "weights": f"{target}, and at most {draft} for the drafter" if memory["draft_bytes"] else target,
        "KV cache": f"{memory['kv_bytes_per_token'] / 1e3:.1f} kB a token"
        + (f", up to {format_bytes(pool)}" if pool else ""),
        "available here": available if pool else f"{available}, which is too little",
    }
    return "\n".join(_line(key, value) for key, value in lines.items())


def _probe_lines(_: str, probe: dict[str, Any]) -> str:
    lines = ["", "accept length  share of steps that accept draft 1, 2, ..."]
    for trial in probe["trials"]:
        changes = ", ".join(f"{key}: {json.dumps(value)}" for key, value in trial["changes"].items())
        shares = " ".join(f"{share:.2f}" for share in trial["acceptance_by_position"])
        lines.append(f"{trial['accept_length']:<15.2f}{shares}  ({changes or 'as given'}; {trial['steps']} steps)")
    lines += ["", probe["verdict"]]
    if probe["better"] is not None:
        lines += ["", yaml.safe_dump(probe["better"], sort_keys=False).rstrip()]
    return "\n".join(lines)


_PRINTERS = {"memory": _memory_lines, "probe": _probe_lines}
