import json

import pytest

from spec_exec import ConfigError
from spec_exec.bench.workload import Item, from_file, synthetic

ROWS = [
    {"question_id": 1, "turns": ["Où est\u2028le café ?", "unused"]},
    {"task_id": 2, "prompt": "raw text", "output_tokens": 5},
    {"task_id": 3, "prompt": None, "input_ids": [4, 5], "output_tokens": 7},
]
TEXT = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.rstrip().encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.encode("utf-16"),
    ],
    ids=["clean", "BOM", "CRLF", "CR", "UTF-16"],
)
@pytest.mark.parametrize("name", ["a.jsonl", "dataset.txt"])
def test_both_jsonl_formats_however_they_were_saved(tmp_path, data, name):
    (tmp_path / name).write_bytes(data)
    assert from_file(tmp_path / name, None, None, raw=False).items == [
        Item("Où est\u2028le café ?", 96, is_chat=True, seed=0),
        Item("raw text", 5, ignore_eos=True, seed=1),
        Item((4, 5), 7, ignore_eos=True, seed=2),
    ]


def test_whole_floats_are_integers(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"input_ids": [4.0, 5], "output_tokens": 12.0}')
    [item] = from_file(tmp_path / "a.jsonl", None, None, raw=False).items
    assert repr((item.prompt, item.max_tokens)) == "((4, 5), 12)"


def test_plain_lines_and_the_built_in_prompts(tmp_path):
    (tmp_path / "lines").write_text("one\n\n  {two}\nthree")
    assert from_file(tmp_path / "lines", 2, 9, raw=True).items == [Item("one", 9), Item("{two}", 9, seed=1)]
    assert len({item.prompt for item in from_file(None, None, None, raw=False).items}) == 16


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n", "holds no prompts"),
        (b'{"prompt": "a"}\n{"prompt": ', "line 2: is not a JSON object"),
        (b'{"text": "a"}', "line 1: has no prompt"),
        (b'{"input_ids": [1, "2"]}', "list of token ids"),
        (b'{"prompt": "a", "output_tokens": 0}', "positive number"),
        (b'{"prompt": "a", "output_tokens": 12.5}', "whole tokens"),
        (b'{"prompt": "a", "output_tokens": Infinity}', "whole tokens"),
        (b'{"input_ids": [1.5]}', "list of token ids"),
        (b"caf\xe9", "Save it as UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, data, message):
    (tmp_path / "a.jsonl").write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        from_file(tmp_path / "a.jsonl", None, None, raw=False)


def test_random_prompts_share_exactly_their_prefix():
    load = synthetic(4, 200, 7, 0.9, 5000)
    assert {(len(item.prompt), item.max_tokens, item.ignore_eos) for item in load.items} == {(200, 7, True)}
    assert {item.prompt[:180] for item in load.items} == {load.primer.prompt[:180]}
    assert len({item.prompt[180] for item in load.items}) == 4
