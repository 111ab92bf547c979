"""The options of the HTTP server. Those of the model behind it are `LlmArgs`."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from spec_exec.config.options import Options
from spec_exec.config.parser_names import ToolParserName
from spec_exec.config.sampling_params import LogitsProcessor


class ServerArgs(Options):
    """The options of `spec-exec serve` that concern HTTP. docs/server.md describes each."""

    host: str = "localhost"
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    api_key: str | None = Field(default=None, min_length=1, repr=False)
    allowed_origins: list[str] = Field(default_factory=list)  # of the web pages that may call the server; * for all
    served_model_name: str | None = None
    chat_template: str | None = None
    allow_request_chat_template: bool = False
    tool_parser: ToolParserName = "auto"
    logits_processors: dict[str, LogitsProcessor] = Field(default_factory=dict)  # requests choose these by name
    drain_timeout: NonNegativeInt = 300  # the seconds that admitted requests get to finish, at shutdown
    log_format: Literal["text", "json"] = "text"  # of the request log

    # Limits on what clients may ask for.
    max_body_bytes: PositiveInt = 4 << 20
    max_json_depth: Annotated[int, Field(ge=8, le=120)] = 64
    max_json_objects: PositiveInt = 50_000  # objects and arrays
    max_choices: PositiveInt = 128  # prompts times samples, in one request
    max_stop_strings: PositiveInt = 32
    max_stop_length: PositiveInt = 256
    max_bad_words: PositiveInt = 1024
    max_logprobs: NonNegativeInt = 20
    max_prompt_logprobs: NonNegativeInt = 500_000  # over all positions of a request's prompts
    max_counted_tokens: PositiveInt = 128 << 10  # in a request that only tokenises or detokenises
    max_queue_size: NonNegativeInt = 256  # the sequences that may wait beyond a full batch
    max_stored_bytes: NonNegativeInt = 64 << 20  # of the conversations that are kept for `previous_response_id`
