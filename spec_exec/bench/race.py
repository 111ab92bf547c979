"""Runs a workload on each contender in turn, so that all see the same machine."""

import asyncio
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from spec_exec.bench.contender import Contender, Reply
from spec_exec.bench.workload import Item, Workload
from spec_exec.errors import RequestError

_WARM_UP_TOKENS = 64
_WARM_UP_LENGTH = 200


@dataclass(frozen=True)
class Turn:
    """One contender's go at some items. The n-th turns of all contenders had the same ones."""

    items: Sequence[Item]
    replies: list[Reply]
    seconds: float


def warm_up(contenders: Sequence[Contender], workload: Workload) -> None:
    """One short request each, which also shows at once whether a contender can run at all."""
    item = workload.items[0]
    # Reversed, so that a server which takes no salt has nothing of the real prompt in its cache.
    prompt = (
        " ".join(item.prompt[:_WARM_UP_LENGTH].split()[::-1])
        if isinstance(item.prompt, str)
        else item.prompt[:-_WARM_UP_LENGTH:-1]
    )
    item = replace(item, prompt=prompt or item.prompt, max_tokens=min(item.max_tokens, _WARM_UP_TOKENS))
    for contender in contenders:
        if error := asyncio.run(_take_turn(contender, replace(workload, primer=None), [item], 1)).replies[0].error:
            raise RequestError(f"{contender.name} failed its first request: {error}")


def race(
    contenders: Sequence[Contender],
    workload: Workload,
    concurrency: int,
    rounds: int,
    after_turn: Callable[[Contender, Turn], None] = lambda contender, turn: None,
) -> dict[str, list[Turn]]:
    """One client alternates prompt by prompt; several alternate by whole passes. The order reverses each time."""
    blocks = [[item] for item in workload.items] if concurrency == 1 else [workload.items]
    turns: dict[str, list[Turn]] = {contender.name: [] for contender in contenders}
    for index, items in enumerate(blocks * rounds):
        for contender in contenders[:: -1 if index % 2 else 1]:
            turns[contender.name].append(turn := asyncio.run(_take_turn(contender, workload, items, concurrency)))
            after_turn(contender, turn)
    return turns


async def _take_turn(contender: Contender, workload: Workload, items: Sequence[Item], concurrency: int) -> Turn:
    """Each client sends its next item as soon as it has a reply."""
    shared_salt = uuid.uuid4().hex
    waiting = iter(enumerate(items))
    replies = {}

    async def client() -> None:
        for index, item in waiting:
            replies[index] = await contender.ask(item, workload, shared_salt if workload.primer else uuid.uuid4().hex)

    try:
        if workload.primer is not None:
            await contender.ask(workload.primer, workload, shared_salt)
        started = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(concurrency)))
        return Turn(items, [replies[index] for index in range(len(items))], time.perf_counter() - started)
    finally:
        await contender.close()
