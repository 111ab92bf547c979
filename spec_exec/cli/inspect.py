"""The `spec-exec inspect` command: shows how a target and its drafter would be run, and optionally how well."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from spec_exec import host
from spec_exec.cli.inspect_report import InspectReport
from spec_exec.cli.options import (
    DRAFT_HELP,
    DRAFT_QUANTIZATION_HELP,
    LORA_HELP,
    NO_LOOKUP_HELP,
    QUANTIZATION_HELP,
    DrafterFlags,
    File,
    Integer,
    Panel,
    Text,
    Texts,
    json_object,
    llm_options,
)
from spec_exec.cli.terminal import print_status
from spec_exec.errors import ConfigError, InsufficientMemoryError, SpecExecError

if TYPE_CHECKING:
    from spec_exec.executor.startup.resolved_config import ResolvedConfig
    from spec_exec.modes.registry import ModeChoice

_DEFAULT_PROBE_TOKENS = 64

_model = Panel("Model").flag
_plan = Panel("Planning").flag
_probe = Panel("Probe").flag


def inspect(
    model: Annotated[str, Argument(help="The target: a checkpoint folder or a hub id.")],
    # Model
    draft: Annotated[Text, _model("draft", DRAFT_HELP)] = None,
    config: Annotated[File, _model("config", "A YAML file of LLM options.", "--extra_llm_api_options")] = None,
    max_draft_len: Annotated[Integer, _model("max-draft-len", "The most drafts per step.")] = None,
    draft_quantization: Annotated[Text, _model("draft-quantization", DRAFT_QUANTIZATION_HELP)] = None,
    no_lookup: Annotated[bool, _model("no-lookup", NO_LOOKUP_HELP)] = False,
    revision: Annotated[Text, _model("revision", "A branch, tag or commit.", "--hf_revision")] = None,
    lora: Annotated[Text, _model("lora", LORA_HELP)] = None,
    dtype: Annotated[Text, _model("dtype", "auto, bfloat16, float16 or float32.")] = None,
    quantization: Annotated[Text, _model("quantization", QUANTIZATION_HELP)] = None,
    # Output
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    # Probe
    probe: Annotated[bool, _probe("probe", "Load the weights, and measure acceptance by position.")] = False,
    prompt: Annotated[Texts, _probe("prompt", "A prompt in place of the built-in ones; repeatable.", "-p")] = None,
    max_tokens: Annotated[Integer, _probe("max-tokens", "The most tokens for each prompt; by default 64.")] = None,
    raw: Annotated[bool, _probe("raw", "Do not apply the chat template.")] = False,
    chat_template_kwargs: Annotated[Text, _probe("chat-template-kwargs", "The template's variables, as JSON.")] = None,
    # Planning
    tp_size: Annotated[Integer, _plan("tp-size", "Tensor-parallel ranks.", "--tensor_parallel_size")] = None,
    ep_size: Annotated[Integer, _plan("ep-size", "Sets of experts.", "--moe_expert_parallel_size")] = None,
    device_gb: Annotated[Integer, _plan("device-gb", "Plan for GPUs of so many gigabytes, one a rank.")] = None,
) -> None:
    """Show how a target and its drafter are read, or why they are refused. Fetches no weights without --probe."""
    report = InspectReport(model, as_json=as_json)
    try:
        if not probe and (prompt or raw or max_tokens is not None or chat_template_kwargs):
            raise ConfigError("--prompt, --max-tokens, --raw and --chat-template-kwargs need --probe. Add it.")
        template_kwargs = json_object("--chat-template-kwargs", chat_template_kwargs)
        if raw and template_kwargs:
            raise ConfigError("--chat-template-kwargs has no effect with --raw. Remove one of the two.")
        if device_gb is not None and device_gb < 1:
            raise ConfigError(f"--device-gb should be at least 1, but is {device_gb}.")
        options = llm_options(
            config,
            DrafterFlags(),
            model=model,
            revision=revision,
            lora=lora,
            dtype=dtype,
            quantization=quantization,
            tensor_parallel_size=tp_size,
            moe_expert_parallel_size=ep_size,
        )
        # With no drafter, the report goes on to show what `--draft auto` would add.
        assumes_auto = draft is None and options.get("speculative_config") is None
        if not options.get("speculative_config"):
            options["speculative_config"] = {"decoding_type": "AUTO"}
        drafter = DrafterFlags(
            draft=draft, max_draft_len=max_draft_len, draft_quantization=draft_quantization, no_lookup=no_lookup
        )
        options = drafter.lay_over(options)

        print_status(f"Reading {model}...")  # before torch is imported, which takes seconds
        resolved = _resolve(options, report, assumes_auto=assumes_auto, device_gb=device_gb)
        report.print_progress()

        if probe:
            from spec_exec.cli.probe import ProbeInputs, run_probe  # imports torch

            inputs = ProbeInputs(
                prompts=prompt,
                max_tokens=_DEFAULT_PROBE_TOKENS if max_tokens is None else max_tokens,
                raw=raw,
                template_kwargs=template_kwargs,
            )
            report.add(probe=run_probe(options, resolved, inputs))
    except SpecExecError as error:
        report.add(error=str(error))
        raise
    finally:
        report.finish()


def _resolve(
    options: dict[str, Any], report: InspectReport, *, assumes_auto: bool, device_gb: int | None
) -> "ResolvedConfig":
    """Goes through the executor's start-up as far as config files allow, and returns the result.

    It adds to `report` step by step, so that a refusal comes with all that was found before it.
    """
    # These are slow to import, so only once the flags are checked.
    from spec_exec.checkpoints.opening import open_checkpoint
    from spec_exec.executor.startup.args import parse_args
    from spec_exec.executor.startup.resolved_config import ResolvedConfig
    from spec_exec.executor.startup.summary import RunSummary
    from spec_exec.modes.registry import choose_mode

    assumes_gpu = device_gb is not None
    args = parse_args(options, assumes_gpu=assumes_gpu)
    checkpoint = open_checkpoint(args.model, args.revision, args.lora)
    choice = choose_mode(args.speculative_config, checkpoint)
    assert choice is not None  # `options` always has a speculative_config
    report.add(assumes="--draft auto" if assumes_auto else None)
    _add_mode_choice(report, choice)

    if args.tokenizer is None and not checkpoint.has_tokenizer():
        args = args.model_copy(update={"skip_tokenizer_init": True})  # config.json alone is enough to inspect
    resolved = ResolvedConfig.resolve(args, checkpoint, choice, assumes_gpu=assumes_gpu)
    _add_mode_choice(report, resolved.choice)  # there is none if the target cannot speculate
    _add_drafting(report, resolved)

    summary = RunSummary.of(resolved)
    report.add(
        weights_format=summary.weights_format,
        draft_format=summary.draft_format,
        lookup_joins=summary.lookup_joins,
    )
    _add_memory(report, resolved, device_bytes=None if device_gb is None else device_gb * 10**9)
    as_given = RunSummary.of(resolved.without_mode()) if assumes_auto else summary
    report.add(suggested_drafts=list(as_given.suggestions), runs=str(as_given))
    return resolved


def _add_mode_choice(report: InspectReport, choice: "ModeChoice | None") -> None:
    """Adds the mode, and what kind of drafter checkpoint it reads, if it reads one."""
    route = choice.route if choice else None
    report.add(
        draft=route.checkpoint.name if route else None,
        mode=choice.config.decoding_type if choice else None,
        variant=route.variant.name if route and route.variant else None,
        draft_architecture=route.architecture if route else None,
    )


def _add_drafting(report: InspectReport, resolved: "ResolvedConfig") -> None:
    """Adds how the mode drafts: its own description, its taps, and the widths of a step."""
    report.add(convention=None, gamma=None)  # every report has these keys, even if the mode does not describe them
    if resolved.mode is not None:
        report.add(**resolved.mode.describe())

    needs = resolved.needs
    sampler_args = resolved.sampler_args(resolved.spec.max_positions)
    report.add(
        target_runs_on=resolved.target.runs_on,
        max_draft_len=needs.max_draft_len,
        taps=list(needs.taps),
        target_layer_ids=[tap - 1 for tap in needs.taps],  # tap n is the output of layer n - 1
        draft_width=needs.draft_width,
        wire_width=sampler_args.wire_width,
        accepted_width=sampler_args.accepted_width,
    )


def _add_memory(report: InspectReport, resolved: "ResolvedConfig", device_bytes: int | None) -> None:
    """Adds the memory that the weights and the KV cache would take on each rank, and how much it has available."""
    try:
        capacity = resolved.capacity(device_bytes)
        capacity.announce()
    except InsufficientMemoryError:
        capacity = None  # this is no error, since the model may well be meant for another machine

    # This process has by now what one that runs the model has before its weights: the libraries and the tokenizer.
    program_bytes = host.resident_memory()
    peak_bytes = None  # of the host's memory, without the KV in use
    if resolved.args.device == "cpu" and resolved.args.device_map is None:
        weight_bytes = resolved.target_bytes + resolved.needs.weight_bytes
        peak_bytes = program_bytes + weight_bytes + resolved.target.loading_bytes(resolved.kernels)

    page_size = resolved.args.kv_cache_config.tokens_per_block
    memory = {
        "target_bytes": resolved.target_bytes,
        "draft_bytes": resolved.needs.weight_bytes,
        "kv_bytes_per_token": resolved.page_bytes // page_size,
        "window_bytes_per_token": resolved.cache_costs.window_page // page_size,
        "state_bytes_per_request": resolved.cache_costs.slot,
        "kv_pool_bytes": capacity.total_bytes if capacity else None,
        "kv_pool_tokens": capacity.num_pages * page_size if capacity else None,
        "max_seq_len": capacity.max_seq_len if capacity else None,
        "ranks": resolved.group.size,
        "available_bytes": device_bytes or resolved.available_bytes(),
        "program_bytes": program_bytes,
        "peak_bytes": peak_bytes,
    }
    report.add(memory=memory)
