"""Finds a checkpoint's chat templates, in each of the places where tokenizers and multimodal processors keep them."""

from pathlib import PurePosixPath

from spec_exec.checkpoints.files import ModelFiles
from spec_exec.errors import CheckpointError

_DEFAULT = "default"  # the name of the template that is used unless another is asked for
_DEFAULT_FILE = "chat_template.jinja"
_NAMED_FOLDER = "additional_chat_templates"
# These may have a `chat_template` setting. transformers' tokenizers read only the first, and its processors the others.
_SETTINGS_FILES = ("tokenizer_config.json", "chat_template.json", "processor_config.json", "preprocessor_config.json")


def read_chat_templates(files: ModelFiles) -> str | dict[str, str] | None:
    """Returns the one template among these files, or all of them by name. The files need not hold a whole tokenizer.

    Jinja files come first. The settings are then read in order, until one of them has the default template.
    """
    paths = {PurePosixPath(filename).stem: files.find(filename) for filename in named_template_files(files)}
    paths[_DEFAULT] = files.find(_DEFAULT_FILE) or paths.get(_DEFAULT)
    templates = {name: path.read_text("utf-8-sig", errors="replace") for name, path in paths.items() if path}
    for filename in _SETTINGS_FILES:
        if _DEFAULT not in templates:
            templates = _read_setting(files, filename) | templates
    if templates.keys() == {_DEFAULT}:
        return templates[_DEFAULT]
    return templates or None


def named_template_files(files: ModelFiles) -> list[str]:
    """Returns the names of the files that each hold a further template, such as `tool_use`."""
    if files.folder is not None:  # listing all of a local folder could take long
        return [f"{_NAMED_FOLDER}/{path.name}" for path in sorted(files.folder.glob(f"{_NAMED_FOLDER}/*.jinja"))]
    return [name for name in files.names() if name.startswith(f"{_NAMED_FOLDER}/") and name.endswith(".jinja")]


def _read_setting(files: ModelFiles, filename: str) -> dict[str, str]:
    """Returns the templates in one JSON file by name. It may hold one, a list of named ones, or a mapping."""
    setting = (files.read_json(filename) or {}).get("chat_template")
    if not setting:
        return {}
    if isinstance(setting, list) and all(isinstance(entry, dict) for entry in setting):
        setting = {str(entry.get("name")): entry.get("template") for entry in setting}
    templates = setting if isinstance(setting, dict) else {_DEFAULT: setting}
    if not all(isinstance(template, str) for template in templates.values()):
        raise CheckpointError(
            f"The chat_template in the {filename} of {files.name} is not a template. Repair it, or download it again."
        )
    return templates
