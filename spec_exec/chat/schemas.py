"""What a JSON schema says about types, which is needed where a format writes values without saying theirs."""

from typing import Any

_MAX_PARTS = 256  # of one value's schema, which may refer to itself
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "discriminator"),
    *("$schema", "$id", "$comment", "$defs", "definitions"),
}


def type_of_value(value: Any) -> str:
    """Returns JSON Schema's name for the type of a JSON value."""
    return _TYPE_NAMES.get(type(value), "null")


def constraints(schema: dict[str, Any]) -> set[str]:
    """Returns those of a schema's keywords that constrain a value."""
    return {keyword for keyword in schema if keyword not in _ANNOTATIONS and not keyword.startswith("x-")}


def alternatives(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the schemas of which a value must meet one, with references followed and lists of types taken apart.

    `root` is the document that references point into. What cannot be followed allows anything.
    """
    found = []
    pending = [schema]
    for _ in range(_MAX_PARTS):
        if not pending:
            return found
        part = pending.pop(0)
        if not isinstance(part, dict):
            found += [] if part is False else [{}]
            continue
        keyword, branches = _branches(part, root)
        if keyword is None:
            found.append(part)
            continue
        shared = {key: value for key, value in part.items() if key != keyword}
        pending += [shared | branch if isinstance(branch, dict) else branch for branch in branches]
    return [{}]


def _branches(schema: dict[str, Any], root: dict[str, Any]) -> tuple[str | None, list[Any]]:
    """Returns a keyword that stands for other schemas, and those schemas; or `None` if there is no such keyword."""
    if isinstance(schema.get("$ref"), str):
        return "$ref", [_follow(schema["$ref"], root)]
    for keyword in ("anyOf", "oneOf"):
        if isinstance(schema.get(keyword), list):
            return keyword, schema[keyword]
    if isinstance(schema.get("allOf"), list) and len(schema["allOf"]) == 1:
        return "allOf", schema["allOf"]
    if isinstance(schema.get("type"), list):
        return "type", [{"type": name} for name in schema["type"]]
    if "nullable" in schema:  # OpenAPI's way to allow null
        return "nullable", [{}, {"type": "null"}] if schema["nullable"] else [{}]
    return None, []


def _follow(reference: str, root: dict[str, Any]) -> Any:
    target: Any = root
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target


def listed_values(schema: dict[str, Any]) -> list[Any] | None:
    """Returns the values of a schema's `const` or `enum`, or `None` if it has neither."""
    if "const" in schema:
        return [schema["const"]]
    values = schema.get("enum")
    return values if isinstance(values, list) else None


def properties(schema: dict[str, Any]) -> dict[str, Any]:
    """Returns the schemas of an object's properties, by key."""
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


def argument_types(parameters: dict[str, Any], key: str) -> set[str]:
    """Returns the JSON types that one of a function's arguments may have. It is empty if the schema does not say."""
    types: set[str] = set()
    for schema in _schemas_of_argument(parameters, key):
        for alternative in alternatives(schema, parameters):
            values = listed_values(alternative)
            if isinstance(alternative.get("type"), str):
                types.add(alternative["type"])
            elif values is not None:
                types.update(map(type_of_value, values))
            else:
                return set()
    return types | {"integer"} if "number" in types else types


def _schemas_of_argument(parameters: dict[str, Any], key: str) -> list[Any]:
    objects = alternatives(parameters, parameters)
    if isinstance(parameters.get("allOf"), list):
        objects += alternatives({"anyOf": parameters["allOf"]}, parameters)
    declared = [properties(each)[key] for each in objects if key in properties(each)]
    return declared or [each.get("additionalProperties") for each in objects]
