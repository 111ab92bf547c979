"""Reads `LLM` options from a YAML file."""

from pathlib import Path
from typing import Any

import yaml

from spec_exec.errors import ConfigError


class _UniqueKeyLoader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value} is repeated", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def read_options(path: Path) -> dict[str, Any]:
    """Returns the file's top-level mapping, whose keys have yet to be validated. An empty file holds no options."""
    try:
        content = path.read_bytes()  # as bytes, so that a byte-order mark picks the encoding
        options = yaml.load(content, _UniqueKeyLoader)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} is not text in UTF-8 or UTF-16. Save it as UTF-8.") from None

    if options is None:
        return {}
    if not isinstance(options, dict):
        raise ConfigError(f"{path} should hold `key: value` lines, but holds a {type(options).__name__}.")
    return {str(key): value for key, value in options.items()}
