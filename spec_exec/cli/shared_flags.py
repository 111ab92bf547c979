"""The flags that `generate`, `chat` and `batch` have in common, each as the type of a command's parameter."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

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
    Real,
    Text,
    Texts,
    llm_options,
)

speculation_flag = Panel("Speculation").flag
sampling_flag = Panel("Sampling").flag
model_flag = Panel("Model").flag

Draft = Annotated[Text, speculation_flag("draft", DRAFT_HELP)]
MaxDraftLen = Annotated[Integer, speculation_flag("max-draft-len", "The most drafts per step.")]
DraftQuantization = Annotated[Text, speculation_flag("draft-quantization", DRAFT_QUANTIZATION_HELP)]
NoLookup = Annotated[bool, speculation_flag("no-lookup", NO_LOOKUP_HELP)]

MaxTokens = Annotated[Integer, sampling_flag("max-tokens", "The most tokens in a reply; by default, all that fit.")]
Temperature = Annotated[Real, sampling_flag("temperature", "Greedy if no sampler is set.")]
TopK = Annotated[Integer, sampling_flag("top-k", "Keep the k likeliest tokens.")]
TopP = Annotated[Real, sampling_flag("top-p", "Keep the likeliest tokens up to this mass.")]
MinP = Annotated[Real, sampling_flag("min-p", "Drop tokens below this share of the best.")]
Seed = Annotated[Integer, sampling_flag("seed", "Makes sampling repeatable.")]
Stop = Annotated[Texts, sampling_flag("stop", "Stop before this text; repeatable.")]

Raw = Annotated[bool, model_flag("raw", "Do not apply the chat template.")]
TemplateKwargs = Annotated[Text, model_flag("chat-template-kwargs", "The template's variables, as JSON.")]
Config = Annotated[File, model_flag("config", "A YAML file of LLM options.", "--extra_llm_api_options")]
Revision = Annotated[Text, model_flag("revision", "A branch, tag or commit.", "--hf_revision")]
Lora = Annotated[Text, model_flag("lora", LORA_HELP)]
Dtype = Annotated[Text, model_flag("dtype", "auto, bfloat16, float16 or float32.")]
Quantization = Annotated[Text, model_flag("quantization", QUANTIZATION_HELP)]
Device = Annotated[Text, model_flag("device", "auto, cpu or cuda.")]
TpSize = Annotated[Integer, model_flag("tp-size", "Tensor-parallel ranks.", "--tensor_parallel_size")]
NumThreads = Annotated[Integer, model_flag("num-threads", "By default, one per core.")]
MaxSeqLen = Annotated[Integer, model_flag("max-seq-len", "The context: tokens of prompt plus reply.")]

_MODEL_OPTIONS = ("model", "revision", "lora", "dtype", "quantization", "device", "num_threads", "max_seq_len")
_SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "seed")


def model_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options for `LLM`. `flags` is a command's `context.params`, which holds each parameter by name."""
    drafter = DrafterFlags(
        draft=flags["draft"],
        max_draft_len=flags["max_draft_len"],
        draft_quantization=flags["draft_quantization"],
        no_lookup=flags["no_lookup"],
    )
    config = Path(flags["config"]) if flags["config"] else None
    same_named = {name: flags[name] for name in _MODEL_OPTIONS}
    return llm_options(config, drafter, tensor_parallel_size=flags["tp_size"], **same_named)


def sampling_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options for `SamplingParams`, from a command's `context.params`. One that was left out is `None`."""
    options = {name: flags[name] for name in _SAMPLING_OPTIONS}
    stop_strings = list(flags["stop"] or ())
    return options | {"max_tokens": flags["max_tokens"], "stop": stop_strings or None}
