"""GGUF, the format of llama.cpp, in which one file holds a model's settings, its tokenizer and its tensors.

`GgufCheckpoint` presents such a file as if it were a checkpoint in the transformers format.

    file_names.py          which files a name such as `repo:Q4_K_M` stands for
    header.py              the start of a file: its metadata, and where each tensor lies
    metadata.py            typed access to the metadata
    architectures/         the keys and the tensors that each architecture has of its own
    config.py              the metadata as a config.json
    generation_config.py   the metadata as a generation_config.json
    tensors.py             the tensors, with the names that transformers gives them
    sources.py             the ways to read them in the layouts that transformers gives them
    blocks.py              the bytes of each quantised type, as a `QuantisedMatrix`
    tokenizer.py           the metadata as a tokenizer, which cuts text into words as `splitters.py` says
"""
