"""Replies for tests: read in many chunkings, and scripted into a server's model."""

import itertools
import random

from spec_exec.chat.reply_parser import ReplyParser


def chunkings(text, count=6):
    """Yields the text whole, by characters, and in some random pieces."""
    rng = random.Random(0)
    yield [text]
    yield [*text, ""]
    for num_cuts in range(1, count):
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=num_cuts**2)), len(text)]
        yield [text[start:end] for start, end in itertools.pairwise(cuts)]


def read(pieces, *arguments):
    """Returns the parts of a reply, as (kind or function's name, text)."""
    parser = ReplyParser(*arguments)
    parts = {}
    for number, piece in enumerate(pieces, start=1):
        for delta in parser.feed(piece, is_last=number == len(pieces)):
            label, text = parts.get(delta.index, (delta.name or delta.kind, ""))
            parts[delta.index] = label, text + delta.text
    return list(parts.values())


def read_however_cut(text, *arguments):
    """Returns the parts of a reply, once it is known that no chunking changes them."""
    whole, *others = (read(pieces, *arguments) for pieces in chunkings(text))
    assert all(other == whole for other in others), text
    return whole


def scripted(server, text):
    """Returns the fields of a request that make the model write the text, as far as a grammar lets it."""
    tokenizer = server._executor.tokenizer
    script = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
    prompt_lengths = {}

    def process(request_id, logits, token_ids, *_):
        length = len(token_ids[0])
        count = length - prompt_lengths.setdefault(request_id, length)
        if count < len(script):
            logits[..., script[count]] += 100

    processors = server.service.args.logits_processors
    name = f"script{len(processors)}"
    processors[name] = process
    return {"logits_processors": [name]}
