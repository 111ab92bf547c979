"""Runs a workload on each contender in turn, so that a change in the machine's speed affects all alike."""

import asyncio
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from spec_exec.bench.contender import Contender, Reply
from spec_exec.bench.workload import Item, Workload
from spec_exec.errors import RequestError

_WARM_UP_OUTPUT_TOKENS = 64
_WARM_UP_PROMPT_LENGTH = 200  # in characters or tokens, whichever the prompt is made of


@dataclass(frozen=True)
class Turn:
    """One contender's timed run through some items. The n-th turns of all contenders have the same items."""

    items: Sequence[Item]
    replies: list[Reply]  # one for each item, in the same order
    seconds: float


def warm_up(contenders: Sequence[Contender], workload: Workload) -> None:
    """Sends each contender one short, untimed request, and raises `RequestError` if one cannot answer it."""
    item = _warm_up_item(workload.items[0])
    unprimed = replace(workload, primer=None)
    for contender in contenders:
        turn = asyncio.run(_take_turn(contender, unprimed, [item], concurrency=1))
        error = turn.replies[0].error
        if error:
            raise RequestError(f"{contender.name} failed its first request: {error}")


def _warm_up_item(item: Item) -> Item:
    """Returns a shortened copy of `item`, with its prompt reversed.

    A server that takes no salt then has nothing of the real prompt in its prefix cache.
    """
    prompt: str | tuple[int, ...]
    if isinstance(item.prompt, str):
        words = item.prompt[:_WARM_UP_PROMPT_LENGTH].split()
        prompt = " ".join(reversed(words))
    else:
        prompt = item.prompt[:-_WARM_UP_PROMPT_LENGTH:-1]  # the last tokens, last first
    return replace(item, prompt=prompt or item.prompt, max_tokens=min(item.max_tokens, _WARM_UP_OUTPUT_TOKENS))


def race(
    contenders: Sequence[Contender],
    workload: Workload,
    concurrency: int,
    rounds: int,
    after_turn: Callable[[Turn], None] | None = None,
) -> dict[str, list[Turn]]:
    """Runs the workload `rounds` times on every contender, and returns the turns by the contender's name.

    With one client, the contenders alternate prompt by prompt; with several, by whole passes over the prompts. Their
    order reverses each time, so that a drift in the machine's speed favours none of them.
    """
    items_by_turn = [[item] for item in workload.items] if concurrency == 1 else [workload.items]
    turns: dict[str, list[Turn]] = {contender.name: [] for contender in contenders}
    order = list(contenders)
    for items in items_by_turn * rounds:
        for contender in order:
            turn = asyncio.run(_take_turn(contender, workload, items, concurrency))
            turns[contender.name].append(turn)
            if after_turn is not None:
                after_turn(turn)
        order.reverse()
    return turns


async def _take_turn(contender: Contender, workload: Workload, items: Sequence[Item], concurrency: int) -> Turn:
    """Sends `items` from `concurrency` clients, each of which takes the next item as soon as it has a reply."""
    primer_salt = _new_salt()
    unsent = enumerate(items)  # one iterator, which all clients draw from
    replies: dict[int, Reply] = {}

    async def client() -> None:
        for index, item in unsent:
            # Requests share a prefix cache only where the workload has a prefix for them to share.
            salt = _new_salt() if workload.primer is None else primer_salt
            replies[index] = await contender.ask(item, workload, salt)

    try:
        if workload.primer is not None:
            await contender.ask(workload.primer, workload, primer_salt)
        started = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(concurrency)))
        seconds = time.perf_counter() - started
    finally:
        await contender.close()
    return Turn(items, [replies[index] for index in range(len(items))], seconds)


def _new_salt() -> str:
    return uuid.uuid4().hex
