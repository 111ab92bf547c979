"""The `spec-exec chat` command: checks its flags, loads the model, and runs a `ChatSession`."""

from typing import Annotated

import typer
from typer import Argument, Option

from spec_exec.cli import shared_flags as flags
from spec_exec.cli.options import Text, json_object
from spec_exec.cli.terminal import announce_loading, print_status
from spec_exec.config.sampling_params import SamplingParams


def chat(
    context: typer.Context,
    model: Annotated[str, Argument(help="A checkpoint folder or a hub id.")],
    system: Annotated[Text, Option("--system", help="The system message.")] = None,
    # Speculation
    draft: flags.Draft = None,
    max_draft_len: flags.MaxDraftLen = None,
    draft_quantization: flags.DraftQuantization = None,
    no_lookup: flags.NoLookup = False,
    # Sampling
    max_tokens: flags.MaxTokens = None,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    min_p: flags.MinP = None,
    seed: flags.Seed = None,
    stop: flags.Stop = None,
    # Model
    chat_template_kwargs: flags.TemplateKwargs = None,
    config: flags.Config = None,
    revision: flags.Revision = None,
    lora: flags.Lora = None,
    dtype: flags.Dtype = None,
    quantization: flags.Quantization = None,
    device: flags.Device = None,
    tp_size: flags.TpSize = None,
    num_threads: flags.NumThreads = None,
    max_seq_len: flags.MaxSeqLen = None,
) -> None:
    """Talk with a model. Accepted drafts are green. Ctrl-C stops a reply, and Ctrl-D leaves."""
    options = flags.model_options(context.params)
    options["stream_interval"] = 1  # the first token and the last are timed as they arrive
    params = SamplingParams(**flags.sampling_options(context.params))
    template_kwargs = json_object("--chat-template-kwargs", chat_template_kwargs)

    announce_loading(model)
    # These are slow to import, so only once the flags are checked.
    from spec_exec.cli.chat_session import ChatSession
    from spec_exec.llm import LLM

    with LLM(**options) as llm:
        session = ChatSession(llm, params, system, template_kwargs)
        print_status(f"Running {model}: {llm.summary}.")
        session.run()
