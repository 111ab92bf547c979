"""The changes that fit a conversation's messages to what a template demands.

A *rewrite* takes messages and returns messages. It loses no text, and leaves alone what is already in its form.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile
from typing import TypeAlias

from spec_exec.chat.call_syntax import CallFormat
from spec_exec.chat.conversation import Message, join_texts

Messages: TypeAlias = Sequence[Message]
Rewrite: TypeAlias = Callable[[Messages], Messages]

_INSTRUCTION_ROLES = ("system", "developer")


# Instructions.


def developer_as_system(messages: Messages) -> Messages:
    return [replace(message, role="system") if message.role == "developer" else message for message in messages]


def join_opening_instructions(messages: Messages) -> Messages:
    """Makes one system message of those that open the conversation."""
    count = _num_opening_instructions(messages)
    if count < 2:
        return messages
    return [replace(_joined(messages[:count]), role="system"), *messages[count:]]


def later_instructions_as_user(messages: Messages) -> Messages:
    """Lets the user give the instructions that come after the conversation's start, in the same place."""
    count = _num_opening_instructions(messages)
    return [*messages[:count], *instructions_as_user(messages[count:])]


def instructions_as_user(messages: Messages) -> Messages:
    return [replace(message, role="user") if message.role in _INSTRUCTION_ROLES else message for message in messages]


def with_instruction(messages: Messages, text: str) -> Messages:
    """Adds `text` to the end of the opening instructions."""
    count = _num_opening_instructions(messages)
    if count == 0:
        return [Message("system", text), *messages]
    last = messages[count - 1]
    return [*messages[: count - 1], replace(last, text=join_texts(last.text, text)), *messages[count:]]


def _num_opening_instructions(messages: Messages) -> int:
    return len(list(takewhile(lambda message: message.role in _INSTRUCTION_ROLES, messages)))


# Calls and their results.


def pair_results(messages: Messages, new_id: Callable[[str, str, int], str]) -> Messages:
    """Puts results in the order of their calls, and gives each its call's name and id. Many templates count on that.

    `new_id` spells an id, given the old one, the function's name and the call's number in the conversation.
    """
    paired = []
    num_calls = 0
    for message, results in _with_results(messages):
        places = {call.id: place for place, call in enumerate(message.calls) if call.id}
        has_distinct_ids = len(places) == len(message.calls)
        calls = [
            replace(call, id=new_id(call.id, call.name, number)) for number, call in enumerate(message.calls, num_calls)
        ]
        num_calls += len(calls)

        placed = []
        for arrival, result in enumerate(results):
            place = places.get(result.call_id, len(calls)) if has_distinct_ids and result.call_id else arrival
            if place < len(calls):
                result = replace(result, call_id=calls[place].id, extra={"name": calls[place].name, **result.extra})
            placed.append((place, result))
        paired.append(replace(message, calls=tuple(calls)))
        paired += [result for _, result in sorted(placed, key=lambda pair: pair[0])]
    return paired


def one_call_per_turn(messages: Messages) -> Messages:
    """Gives each call a message of its own, with its result after it."""
    rewritten = []
    for message, results in _with_results(messages):
        rewritten += [replace(message, calls=message.calls[:1]), *results[:1]]
        for place, call in enumerate(message.calls[1:], start=1):
            rewritten += [Message("assistant", calls=(call,)), *results[place : place + 1]]
        rewritten += results[max(len(message.calls), 1) :]
    return rewritten


def text_before_calls(messages: Messages) -> Messages:
    """Gives the text that stands beside calls a message of its own."""
    rewritten = []
    for message in messages:
        if message.text and message.calls:
            rewritten += [Message("assistant", message.text), replace(message, text="")]
        else:
            rewritten.append(message)
    return rewritten


def text_into_result(messages: Messages) -> Messages:
    """Quotes the text that stands beside calls in their first result, for a template that has no other place for it."""
    rewritten = []
    for message, results in _with_results(messages):
        if message.text and message.calls and results:
            quotation = f"(With this call, you said: {message.text})"
            results[0] = replace(results[0], text=join_texts(quotation, results[0].text))
            message = replace(message, text="")
        rewritten += [message, *results]
    return rewritten


def acknowledge_results(messages: Messages) -> Messages:
    """Lets the assistant take a turn between a result and a message of the user's."""
    rewritten: list[Message] = []
    for message in messages:
        if message.role == "user" and rewritten and rewritten[-1].role == "tool":
            rewritten.append(Message("assistant", "OK."))
        rewritten.append(message)
    return rewritten


def calls_as_text(call_format: CallFormat, messages: Messages) -> Messages:
    """Writes calls into the text of their message, as the model would have written them."""
    rewritten = []
    for message in messages:
        if message.calls:
            lines = [message.text, call_format.write(message.calls)]
            message = replace(message, text="\n".join(line for line in lines if line), calls=())
        rewritten.append(message)
    return rewritten


def results_as_user(messages: Messages) -> Messages:
    """Lets the user report each run of results, between the tags that Hermes and Qwen use."""
    rewritten = []
    for is_result, run in groupby(messages, key=lambda message: message.role == "tool"):
        if is_result:
            reports = [f"<tool_response>\n{result.text}\n</tool_response>" for result in run]
            rewritten.append(Message("user", "\n".join(reports)))
        else:
            rewritten += run
    return rewritten


def _with_results(messages: Messages) -> Iterator[tuple[Message, list[Message]]]:
    """Yields each message with the results that follow it. Only a result that opens the conversation is yielded."""
    start = 0
    for end in range(1, len(messages) + 1):
        if end == len(messages) or messages[end].role != "tool":
            yield messages[start], list(messages[start + 1 : end])
            start = end


# The order of turns.


def other_roles_as_user(messages: Messages) -> Messages:
    """Lets the user say all that the assistant does not."""
    return [message if message.role == "assistant" else replace(message, role="user") for message in messages]


def join_same_roles(messages: Messages) -> Messages:
    """Makes one message of each run of the user's messages, and of the assistant's."""
    rewritten = []
    for role, group in groupby(messages, key=lambda message: message.role):
        run = list(group)
        rewritten += [_joined(run)] if role in ("user", "assistant") else run
    return rewritten


def user_speaks_first(messages: Messages) -> Messages:
    """Puts an empty message of the user's after the opening instructions, if there is none in that place."""
    count = _num_opening_instructions(messages)
    if count < len(messages) and messages[count].role == "user":
        return messages
    return [*messages[:count], Message("user"), *messages[count:]]


def _joined(messages: Messages) -> Message:
    return replace(
        messages[0],
        text=join_texts(*(message.text for message in messages)),
        thought=join_texts(*(message.thought for message in messages)),
        calls=tuple(call for message in messages for call in message.calls),
    )
