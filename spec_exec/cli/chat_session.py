"""The loop of `spec-exec chat`: reads a message, streams the reply, and goes on until the input ends."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from spec_exec.chat.conversation import Conversation, Message
from spec_exec.chat.template import ChatTemplate, stored_template
from spec_exec.cli.chat_history import History
from spec_exec.cli.streaming import follow
from spec_exec.cli.terminal import print_status
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import ConfigError
from spec_exec.llm import LLM
from spec_exec.prompts import ChatPrompt

_KEYS = "Ctrl-C stops a reply, /clear forgets the conversation, and Ctrl-D or /exit leaves."


class ChatSession:
    """One conversation with a loaded model. Replies go to standard output, and all else to standard error."""

    def __init__(self, llm: LLM, params: SamplingParams, system: str | None, template_kwargs: dict[str, Any]) -> None:
        tokenizer = llm.tokenizer
        if tokenizer is None or not stored_template(tokenizer):
            raise ConfigError(
                f"{llm.args.model} has no chat template. Choose an instruct model, or use spec-exec generate --raw."
            )
        self._llm = llm
        self._params = params
        self._template_kwargs = template_kwargs
        self._template = ChatTemplate(
            stored_template(tokenizer), tokenizer, allow_special_tokens=llm.args.allow_special_tokens_in_messages
        )
        self._max_seq_len = llm.args.max_seq_len or 0  # a loaded model always has one
        self._history = History(
            self._encode, system=system, max_seq_len=self._max_seq_len, max_tokens=params.max_tokens
        )

    def run(self) -> None:
        """Answers each message on standard input. At a terminal, neither Ctrl-C nor a refused message ends that."""
        is_interactive = sys.stdin.isatty()
        for text in _typed_messages() if is_interactive else _piped_messages():
            command = text.strip()
            if command == "/exit":
                return
            try:
                if command == "/clear":
                    self._history.clear()
                    print_status("The conversation is forgotten.\n")
                elif command == "/help":
                    print_status(f"{_KEYS}\n")
                elif command:
                    self._answer(text)
            except (KeyboardInterrupt, ConfigError) as error:
                if not is_interactive:
                    raise
                print_status(f"error: {error}\n" if isinstance(error, ConfigError) else "[stopped]\n")

    def _answer(self, text: str) -> None:
        """Streams the reply to one message. Of a reply that is stopped, the history keeps what was shown."""
        prompt = self._history.prompt_for(text)
        if prompt.num_forgotten:
            turns = "turn is" if prompt.num_forgotten == 1 else f"{prompt.num_forgotten} turns are"
            print_status(
                f"note: The context of {self._max_seq_len} tokens is filling up: the oldest {turns} forgotten."
            )

        room = self._max_seq_len - len(prompt.token_ids)
        max_tokens = min(self._params.max_tokens or room, room)
        params = self._params.model_copy(update={"max_tokens": max_tokens})
        request = self._llm.generate_async(ChatPrompt(prompt_token_ids=prompt.token_ids), params, streaming=True)
        output = request.outputs[0]
        try:
            run = follow(request, show=True)
        finally:
            request.abort()  # after Ctrl-C it would otherwise run on, unseen
            if output.text:
                self._history.record(prompt, output.text)

        if output.finish_reason == "length":
            limit = "the end of the context" if max_tokens == room else "--max-tokens"
            print_status(f"note: The reply was cut short at {limit}.")
        print_status(f"[{run.describe(has_drafter=self._llm.args.speculative_config is not None)}]\n")

    def _encode(self, messages: Sequence[Message]) -> list[int]:
        return self._template.encode(Conversation(messages, template_inputs=self._template_kwargs))


def _typed_messages() -> Iterator[str]:
    """Yields what is typed at the terminal, until Ctrl-D. Ctrl-C discards the line."""
    with suppress(ImportError):  # some builds of Python lack it
        import readline  # importing it gives `input` editing keys, and earlier lines on the arrow keys

        readline.parse_and_bind("set enable-bracketed-paste on")  # several pasted lines are one message

    print_status(f"{_KEYS}\n")
    while True:
        try:
            text = _ask()
        except KeyboardInterrupt:
            print_status("")
        except EOFError:
            print_status("")
            return
        else:
            yield text


def _ask() -> str:
    """Reads a line after a `>`, which stays out of standard output if that is redirected."""
    if sys.stdout.isatty():
        return input("> ")
    print("> ", end="", file=sys.stderr, flush=True)
    return input()


def _piped_messages() -> Iterator[str]:
    """Yields each line of standard input."""
    for line in sys.stdin.buffer:
        yield line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")
