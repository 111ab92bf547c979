"""Finds the GGUF files that a name stands for.

A name is a file (`folder/model.gguf`, `owner/repo/model.gguf`), a quantisation (`folder:Q4_K_M`, `owner/repo:Q4_K_M`),
or a folder or repository that holds only one model. A large model is split into *parts*, any of which names it.
"""

import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

from spec_exec.checkpoints.files import ModelFiles
from spec_exec.errors import CheckpointError

_SUFFIX = ".gguf"
_MAGIC = b"GGUF"
_PART = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})\.gguf")
_TAGGED = re.compile(r"(?P<place>.+):(?P<tag>[\w.-]+)")
# Repositories also keep image encoders, calibration data and lone MTP layers as GGUF files.
_NOT_A_MODEL = re.compile(r"mmproj|^mtp-|(^|[-.])imatrix(_\w+)?\.gguf$", re.IGNORECASE)
_QUANTISATION = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q\d\w*|BF16|FP?16|FP?32|[MN][XV]FP4\w*)", re.IGNORECASE)


def names_gguf(name: str) -> bool:
    """Returns whether a name can only be that of a GGUF model: a file's, or one with a quantisation after a colon."""
    return not Path(name).expanduser().is_dir() and (_names_file(name) or _TAGGED.fullmatch(name) is not None)


def list_models(files: ModelFiles) -> list[str]:
    """Returns one file for each GGUF model among these. If a model is there both whole and split, it is the whole."""
    by_stem: dict[str, str] = {}
    for filename in sorted(_list_files(files)):
        if not filename.lower().endswith(_SUFFIX) or _NOT_A_MODEL.search(PurePosixPath(filename).name):
            continue
        part = _PART.fullmatch(filename)
        if part is None:
            by_stem[filename[: -len(_SUFFIX)]] = filename
        else:
            by_stem.setdefault(part["stem"], filename)
    return list(by_stem.values())


def locate(name: str, revision: str | None) -> tuple[ModelFiles, list[str]]:
    """Returns the folder or the repository that a name leads to, and the parts of the model there, in order."""
    is_folder = Path(name).expanduser().is_dir()
    if not is_folder and _names_file(name):
        place, filename = _split_off_filename(name)
        return ModelFiles(place, revision), _all_parts(filename)

    tagged = None if is_folder else _TAGGED.fullmatch(name)
    if tagged and _names_file(tagged["place"]):
        raise CheckpointError(f"{tagged['place']} is one file, so it takes no tag. Remove :{tagged['tag']}.")
    files = ModelFiles(tagged["place"] if tagged else name, revision)
    filename = _choose_model(files, tagged["tag"] if tagged else None)
    return files, _all_parts(filename)


def _names_file(name: str) -> bool:
    """Returns whether a name is a GGUF file's. One without the suffix, such as Ollama keeps, goes by its start."""
    if name.lower().endswith(_SUFFIX):
        return True
    path = Path(name).expanduser()
    if not path.is_file():
        return False
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC
    return False


def _list_files(files: ModelFiles) -> list[str]:
    """Returns the names of the files. A folder is searched one level down, so that a wrong one is refused promptly."""
    if files.folder is None:
        return files.names()
    paths = [*files.folder.glob(f"*{_SUFFIX}"), *files.folder.glob(f"*/*{_SUFFIX}")]
    return [path.relative_to(files.folder).as_posix() for path in paths]


def _split_off_filename(name: str) -> tuple[str, str]:
    """Returns the folder or the repository of a file, and the file's name within it."""
    path = Path(name).expanduser()
    if path.is_file():
        return str(path.parent), path.name
    pieces = name.split("/", maxsplit=2)
    is_on_hub = len(pieces) == 3 and not name.startswith((".", "/", "~")) and not path.parent.is_dir()
    if not is_on_hub:
        raise CheckpointError(
            f"The file {name} does not exist. Give the path of a GGUF file, or owner/repo/file.gguf for one on the hub."
        )
    owner, repository, filename = pieces
    return f"{owner}/{repository}", filename


def _choose_model(files: ModelFiles, tag: str | None) -> str:
    """Returns a file of the one model that has this tag in its path, or of the only model."""
    models = list_models(files)
    if not models:
        raise files.missing_error("GGUF model", "Name a folder or a repository of GGUF files, or leave out the tag.")

    matches = models if tag is None else _with_tag(models, tag)
    if len(matches) == 1:
        return matches[0]
    if not matches:
        raise files.missing_error(f"GGUF model with the tag {tag}", _offer(files, models))
    raise CheckpointError(
        f"{files.name} holds {len(matches)} GGUF models that could be meant. {_offer(files, matches)}"
    )


def _with_tag(models: list[str], tag: str) -> list[str]:
    """Returns the models whose quantisation is `tag`. If none is, any whole word of a model's path may be."""
    exact = [model for model in models if _quantisation_of(model) == tag.upper()]
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.IGNORECASE)
    return exact or [model for model in models if word.search(model)]


def _quantisation_of(filename: str) -> str | None:
    """Returns the last thing in a path that looks like a quantisation, such as Q4_K_M, in capitals."""
    found = [match[0].upper() for match in _QUANTISATION.finditer(filename)]
    return found[-1] if found else None


def _offer(files: ModelFiles, models: list[str]) -> str:
    """Returns a sentence that tells how to name each of these models."""
    tags = {_quantisation_of(model) for model in models}
    if None in tags or len(tags) < len(models):
        return f"Name one as {files.name}/FILE, where FILE is one of {', '.join(models)}."
    return f"Name one as {files.name}:TAG, where TAG is one of {', '.join(sorted(map(str, tags)))}."


def _all_parts(filename: str) -> list[str]:
    part = _PART.fullmatch(filename)
    if part is None:
        return [filename]
    numbers = range(1, int(part["count"]) + 1)
    return [f"{part['stem']}-{number:05}-of-{part['count']}{_SUFFIX}" for number in numbers] or [filename]
