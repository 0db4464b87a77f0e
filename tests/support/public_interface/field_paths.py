"""Conversion of a JSON Schema into the paths of its fields."""

from functools import reduce
from operator import getitem


def list_field_paths(schema, document=None, opaque_keys=()):
    """Return `.a.b[].c` for each field of `schema`, and `.a.b[].c = value` for each of its choices.

    References are resolved in `document`, by default `schema`. The contents of `opaque_keys` are left out.
    """

    def visit_node(node, path, open_references):
        if not isinstance(node, dict):
            return
        if (reference := node.get("$ref")) and reference not in open_references:
            target = reduce(getitem, reference.split("/")[1:], document or schema)
            yield from visit_node(target, path, {*open_references, reference})
        for choice in [node["const"]] if "const" in node else node.get("enum", ()):
            yield f"{path} = {choice}"
        for key, child in node.get("properties", {}).items():
            yield f"{path}.{key}"
            if key not in opaque_keys:
                yield from visit_node(child, f"{path}.{key}", open_references)
        for suffix, children in (
            ("", [*node.get("anyOf", ()), *node.get("oneOf", ()), *node.get("allOf", ())]),
            ("[]", [node.get("items"), *node.get("prefixItems", ())]),
            (".*", [node.get("additionalProperties"), *node.get("patternProperties", {}).values()]),
        ):
            for child in children:
                yield from visit_node(child, path + suffix, open_references)

    return list(visit_node(schema, "", set()))
