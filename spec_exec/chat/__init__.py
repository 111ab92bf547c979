"""Conversations as a model reads and writes them. Nothing here knows of HTTP, tensors or the executor.

On the way in, a conversation becomes a prompt:

    conversation.py      The messages, calls and functions, whichever API they came by.
    template.py          A chat template, which renders any conversation with nothing missing.
    markers.py           What keeps a special token that a message spells from forging a turn.
    dialect.py           The way in which one template wants messages and functions spelt.
    probes.py            What a template demands, found by rendering small conversations.
    rewrites.py          The changes that fit a conversation to those demands.

On the way out, a reply becomes thoughts, text and calls:

    call_syntax.py       The terms in which a format of calls is described.
    call_formats.py      How each family of models writes a call, as data.
    thought_formats.py   How each family marks a thought, as data.
    reply_parser.py      The one parser, which reads any of those formats as the text arrives.
                         It uses cursor.py, and argument_readers.py for each syntax of arguments.
    reply_grammar.py     The grammar that forces a call in any of those formats.
                         It uses argument_grammar.py, and schemas.py to read a function's parameters.
"""
