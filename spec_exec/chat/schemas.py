"""What a JSON schema says about a value, which is needed where a format writes values in another way than JSON."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

import regex

Schema = dict[str, Any]

TYPES = ("string", "number", "boolean", "null", "array", "object")
# The keywords that constrain a value of each type, and say nothing about the others.
KEYWORDS_BY_TYPE = {
    "string": {"pattern", "format", "minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {
        "items",
        "prefixItems",
        "additionalItems",
        "unevaluatedItems",
        "minItems",
        "maxItems",
        "uniqueItems",
        "contains",
        "minContains",
        "maxContains",
    },
    "object": {
        "properties",
        "required",
        "additionalProperties",
        "patternProperties",
        "unevaluatedProperties",
        "propertyNames",
        "minProperties",
        "maxProperties",
        "dependencies",
        "dependentRequired",
        "dependentSchemas",
    },
}
_GENERAL_KEYWORDS = {"type", "const", "enum", "$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if"}

_KEYWORDS_OF_SCHEMAS = {  # each holds a schema, or a list of them
    "allOf",
    "anyOf",
    "oneOf",
    "not",
    "if",
    "then",
    "else",
    "items",
    "prefixItems",
    "additionalItems",
    "contains",
    "unevaluatedItems",
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
}
_KEYWORDS_OF_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_DATA_KEYWORDS = {"const", "enum", "default", "examples", "dependentRequired", "x-guidance"}
_LOWER_BOUNDS = {"minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"}
_UPPER_BOUNDS = {"maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"}
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_MAX_PARTS = 1024  # of one value's schema, which may refer to itself
_PATTERN_SECONDS = 0.05  # for one key, since a pattern comes from a client and may backtrack without end
_ROOT = "#/$defs/root"


def type_of_value(value: Any) -> str:
    """Returns JSON Schema's name for the type of a JSON value."""
    return _TYPE_NAMES.get(type(value), "null")


def constraints(schema: Schema, type_name: str) -> set[str]:
    """Returns those of a schema's keywords, other than `type`, that constrain a value of the given type."""
    own_keywords = KEYWORDS_BY_TYPE.get("number" if type_name == "integer" else type_name, set())
    return schema.keys() & (own_keywords | _GENERAL_KEYWORDS) - {"type"}


def listed_values(schema: Schema) -> list[Any] | None:
    """Returns the values of a schema's `const` or `enum`, or `None` if it has neither."""
    if "const" in schema:
        return [schema["const"]]
    values = schema.get("enum")
    return values if isinstance(values, list) else None


def properties(schema: Schema, keyword: str = "properties") -> dict[str, Any]:
    """Returns the schemas of an object's properties by key, or those of `patternProperties` by pattern."""
    found = schema.get(keyword)
    return found if isinstance(found, dict) else {}


def required_keys(schema: Schema) -> list[str]:
    """Returns the keys that an object must have."""
    found = schema.get("required")
    return [key for key in found if isinstance(key, str)] if isinstance(found, list) else []


def property_schema(schema: Schema, key: str) -> Any:
    """Returns the schema that an object's schema gives to the value at `key`."""
    found = [part for pattern, part in properties(schema, "patternProperties").items() if _matches(pattern, key)]
    if key in properties(schema):
        found.insert(0, properties(schema)[key])
    if not found:
        return schema.get("additionalProperties", True)
    return found[0] if len(found) == 1 else {"allOf": found}


def _matches(pattern: str, key: str) -> bool:
    try:
        return regex.search(pattern, key, timeout=_PATTERN_SECONDS) is not None
    except (regex.error, TimeoutError):
        return False


def rewritten(schema: Any, rewrite: Callable[[Schema], Schema]) -> Any:
    """Returns a copy of a schema in which `rewrite` has been applied to every subschema, the innermost first."""
    if isinstance(schema, list):
        return [rewritten(each, rewrite) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {}
    for keyword, value in schema.items():
        if keyword in _KEYWORDS_OF_NAMED_SCHEMAS and isinstance(value, dict):
            copy[keyword] = {name: rewritten(each, rewrite) for name, each in value.items()}
        elif keyword in _KEYWORDS_OF_SCHEMAS:
            copy[keyword] = rewritten(value, rewrite)
        elif keyword in _DATA_KEYWORDS:
            copy[keyword] = value
        else:  # a reference may point into any other keyword, such as OpenAPI's `components`
            copy[keyword] = rewritten(value, rewrite) if isinstance(value, dict) else value
    return rewrite(copy)


def standalone(schema: Schema, root: Schema) -> Schema:
    """Returns a part of the document `root` as a document of its own, whose references mean what they meant there."""
    references = []

    def redirect(part: Schema) -> Schema:
        reference = part.get("$ref")
        if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
            part["$ref"] = _ROOT + reference[1:]
        references.append(reference)
        return {keyword: value for keyword, value in part.items() if keyword != "$id"}

    moved: Schema = rewritten(schema, redirect)
    if not any(references):
        return schema
    moved.pop("definitions", None)
    return moved | {"$defs": {"root": rewritten(root, redirect)}}


def alternatives(schema: Any, root: Schema) -> list[Schema] | None:
    """Returns schemas of one `type` each, of which a value must meet one, or `None` if they are too many.

    References into the document `root` are followed, `allOf` is merged, and `oneOf` is read as `anyOf`. Keywords that
    cannot be merged, and references that cannot be followed, are left in an `allOf`.
    """
    found: list[Schema] = []
    pending: list[tuple[Schema, list[Any]]] = [({}, [schema])]  # what is merged, and what has yet to be
    for _ in range(_MAX_PARTS):
        if not pending:
            return found
        merged, parts = pending.pop()
        if not parts:
            found += _by_type(merged)
        elif isinstance(parts[0], dict):
            own, choices = _taken_apart(parts[0], root)
            pending += [(_merge(merged, own), choice + parts[1:]) for choice in reversed(choices)]
        elif parts[0] is not False:
            pending.append((merged, parts[1:]))
    return None


def _taken_apart(schema: Schema, root: Schema) -> tuple[Schema, list[list[Any]]]:
    """Returns the plain keywords of a schema, and lists of further schemas. A value must meet all those of one list."""

    def without(keyword: str) -> Schema:
        return {key: value for key, value in schema.items() if key != keyword}

    if isinstance(schema.get("$ref"), str):
        target = _follow(schema["$ref"], root)
        if target is None:
            return {"allOf": [{"$ref": schema["$ref"]}]}, [[without("$ref")]]
        return {}, [[without("$ref"), target]]
    if isinstance(schema.get("allOf"), list):
        return {}, [[without("allOf"), *schema["allOf"]]]
    for keyword in ("anyOf", "oneOf"):
        if isinstance(schema.get(keyword), list):
            return {}, [[without(keyword), branch] for branch in schema[keyword]]

    own = without("const")
    own.pop("allOf", None)  # it is no list, and so is malformed
    if not isinstance(own.get("enum"), list):
        own.pop("enum", None)
    if "const" in schema:
        own["enum"] = [schema["const"]]
    if "type" in own:
        names = own["type"] if isinstance(own["type"], list) else [own["type"]]
        own["type"] = [*names, "null"] if own.get("nullable") is True else names  # OpenAPI's way to allow null
    return own, [[]]


def _follow(reference: str, root: Schema) -> Any:
    """Returns the schema that a JSON pointer leads to, or `None`."""
    address, *steps = unquote(reference).split("/")
    target: Any = root if address == "#" else None
    for step in steps:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def _merge(first: Schema, second: Schema) -> Schema:
    """Returns the schema of the values that meet both of two schemas, which hold plain keywords only."""
    merged = first | second
    unmerged = [*first.get("allOf", ()), *second.get("allOf", ())]
    for keyword in [keyword for keyword in first if keyword in second and first[keyword] != second[keyword]]:
        both = [first[keyword], second[keyword]]
        if keyword == "type":
            merged[keyword] = _common_types(*both)
        elif keyword == "required":
            merged[keyword] = list(dict.fromkeys(required_keys(first) + required_keys(second)))
        elif keyword == "enum":
            merged[keyword] = [value for value in both[0] if value in both[1]]
        elif keyword in _LOWER_BOUNDS | _UPPER_BOUNDS and all(type(each) in (int, float) for each in both):
            merged[keyword] = max(both) if keyword in _LOWER_BOUNDS else min(both)
        elif keyword in ("items", "additionalProperties") and not any(isinstance(each, list) for each in both):
            merged[keyword] = {"allOf": both}
        elif keyword not in ("properties", "allOf") and any(constraints({keyword: None}, name) for name in TYPES):
            unmerged.append({keyword: first[keyword]})

    if constraints(first, "object") and constraints(second, "object"):
        keys = properties(first) | properties(second)
        if keys:
            merged["properties"] = {
                key: _both(property_schema(first, key), property_schema(second, key)) for key in keys
            }
    if unmerged:
        merged["allOf"] = unmerged
    return merged


def _both(first: Any, second: Any) -> Any:
    if first is True or second is True:
        return second if first is True else first
    return {"allOf": [first, second]}


def _common_types(first: list[str], second: list[str]) -> list[str]:
    def is_allowed(name: str, names: list[str]) -> bool:
        return name in names or (name == "integer" and "number" in names)

    return [name for name in (*TYPES, "integer") if is_allowed(name, first) and is_allowed(name, second)]


def _by_type(schema: Schema) -> list[Schema]:
    """Returns a merged schema once for each type that it allows, with only the listed values of that type."""
    values = listed_values(schema)
    found = []
    for name in _common_types(schema.get("type", [*TYPES]), [*TYPES]):
        if name == "integer" and "number" in schema.get("type", TYPES):
            continue
        typed = schema | {"type": name}
        if values is not None:
            typed["enum"] = [value for value in values if _common_types([type_of_value(value)], [name])]
        if values is None or typed["enum"]:
            found.append(typed)
    return found


def argument_schemas(parameters: Schema, key: str) -> list[Schema]:
    """Returns the `alternatives` of one of a function's arguments. There are none if the schema rules the key out."""
    objects = [each for each in alternatives(parameters, parameters) or [] if each["type"] == "object"]
    declaring = [each for each in objects if key in properties(each)]
    schemas = [property_schema(each, key) for each in declaring or objects]
    return alternatives({"anyOf": schemas}, parameters) or []


def argument_types(parameters: Schema, key: str) -> set[str]:
    """Returns the JSON types that one of a function's arguments may have. It is empty if the schema rules it out."""
    types = {each["type"] for each in argument_schemas(parameters, key)}
    return types | {"integer"} if "number" in types else types
