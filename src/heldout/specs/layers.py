"""What the parts inside a block share: each is built once for each layer, and a list of them repeats."""

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

from pydantic import GetCoreSchemaHandler, GetPydanticSchema, TypeAdapter
from pydantic_core import CoreSchema, core_schema

from heldout.settings.base import Mistake
from heldout.settings.kinds import AnyKind
from heldout.specs.model import ModelSettings
from heldout.specs.parts import Part


class LayerPart(Part):
    """Its module has `build(settings, width)`, which may also name any field of `models.transformer.Place`."""

    model_keys: ClassVar[tuple[str, ...]] = ()  # of the settings that only some layers read, those that reach it

    def token_products(self, model: ModelSettings) -> int:
        """Multiply-adds for one token, going forward."""
        return self.products(model.width)

    def parameters(self, model: ModelSettings, layer: int, longest: int) -> int | None:
        """None if only building it can tell."""
        return None


def per_layer(family: Any) -> GetPydanticSchema:
    """Reads one kind or a list of them. A list of one is that kind itself, so that both have one id."""
    one: Any = AnyKind[family]  # type: ignore[misc]
    read_list: Callable[[], TypeAdapter[Any]] = cache(lambda: TypeAdapter(tuple[one, ...]))

    def read(given: Any) -> Any:
        if not isinstance(given, list | tuple):
            return None if given is None else family.of(given)
        if not (parts := read_list().validate_python(given)):
            raise Mistake("is empty. Give at least one entry.")
        return parts if len(parts) > 1 else parts[0]

    def schema(_: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        written, whole = handler.generate_schema(one | list[one] | None), core_schema.simple_ser_schema("any")
        return core_schema.no_info_plain_validator_function(read, json_schema_input_schema=written, serialization=whole)

    return GetPydanticSchema(schema)
