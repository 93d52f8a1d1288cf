"""The JSON Schema of an experiment's file: pydantic's, with the short forms that our validators take."""

import re

from pydantic.json_schema import GenerateJsonSchema

from banditflow import Experiment
from banditflow.config.learner import CustomLearnerConfig, LegacyConfig, VowpalWabbitConfig
from tests.reference.keys import default, meanings

CLASS_PATH = {"type": "string", "pattern": r"^\w+(\.\w+)*:\w+$"}
LEARNERS = [{"enum": ["default", "vw", "legacy"]}, CLASS_PATH]
DURATION = {"type": ["string", "number"], "pattern": r"^(\d+(\.\d+)? *[dhmsDHMS] *)+$", "minimum": 0}
VARIABLE = {"type": "string", "pattern": r"\$\{[A-Za-z_]\w*(:-[^{}]*)?\}"}


def or_variable(schema):
    """The schema, which also takes `${NAME}` wherever it takes a single value."""
    schema = dict(schema)
    for part in ("items", "additionalProperties"):
        if isinstance(schema.get(part), dict):
            schema[part] = or_variable(schema[part])
    if "anyOf" in schema:
        return schema | {"anyOf": list(map(or_variable, schema["anyOf"]))}
    is_any_text = schema.get("type") == "string" and not schema.keys() & {"pattern", "enum", "const"}
    if is_any_text or schema.get("type", "object") in ("object", "array", "null"):
        return schema
    notes = {key: schema.pop(key) for key in ("description", "default") if key in schema}
    return {"anyOf": [schema, VARIABLE], **notes}


class _AsWritten(GenerateJsonSchema):
    def function_before_schema(self, schema):
        strict = super().function_before_schema(schema)
        match schema["function"]["function"].__name__:
            case "parse_duration":
                return dict(DURATION)
            case "as_list":
                return {"anyOf": [strict, strict["items"]]}
            case "_expand_bare_learners":
                one = {"anyOf": [strict["items"], *LEARNERS]}
                return {"anyOf": [strict | {"items": one}, one]}
            case "_switch_section":
                return {"anyOf": [strict, {"type": "boolean"}]}
            case "_with_type":
                return {"anyOf": [strict, *LEARNERS]}
            case "_list_the_actions":
                return {"anyOf": [strict, {"type": "integer", "minimum": 2}]}
        return strict

    def str_schema(self, schema):
        also = {"type": ["string", "number"]} if schema.get("coerce_numbers_to_str") else {}
        return super().str_schema(schema) | also

    def tagged_union_schema(self, schema):
        return {"anyOf": list(map(self.generate_inner, schema["choices"].values()))}

    def model_schema(self, schema):
        result, section = super().model_schema(schema), schema["cls"]
        for name, key in result["properties"].items():
            key["description"] = re.sub(r"\[(.*?)\]\((.*?)\)", r"\1 (docs/\2)", meanings(section)[name])
            key.pop("default", None)
            if (value := default(section.model_fields[name])) is not None:
                key["default"] = value
        result.pop("description", None)
        if section is CustomLearnerConfig:
            result["properties"]["type"] |= CLASS_PATH
        if section in (VowpalWabbitConfig, LegacyConfig):
            result["required"] = ["type"]
        result["properties"] = {name: or_variable(key) for name, key in result["properties"].items()}
        if "required" not in result:  # a bare heading is null
            result["type"] = ["object", "null"]
        if section._main_key:
            return {"anyOf": [result, result["properties"][section._main_key]]}
        return result

    def field_title_should_be_set(self, schema):
        return False


def document():
    result = Experiment.model_json_schema(schema_generator=_AsWritten)
    return {"$schema": _AsWritten.schema_dialect, **result, "title": "A banditflow experiment"}
