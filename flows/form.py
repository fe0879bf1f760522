"""Describe a flow's parameters to Prefect, which makes its form of them and checks what is submitted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import GetJsonSchemaHandler

from shardmill.options.declare import Options
from shardmill.options.secrets import schema_without_secrets


def describe_parameters(function: Callable[..., Any], model: type[Options]) -> None:
    """Give each of the function's parameters the description of the model's field, and have it refuse secrets."""
    names = [name for name in function.__annotations__ if name != "return"]
    # The Args section of the docstring is where Prefect looks for descriptions.
    lines = [f"    {name}: {model.model_fields[name].description}\n" for name in names]
    function.__doc__ = f"{function.__doc__}\n\nArgs:\n{''.join(lines)}"
    for name in names:
        function.__annotations__[name] = Annotated[function.__annotations__[name], _WithoutSecrets(name)]


@dataclass(frozen=True)
class _WithoutSecrets:
    """An annotation that adds the rules against secrets to one parameter's JSON schema.

    Prefect's server checks each submitted run against that schema, and so refuses a secret before storing it.
    """

    parameter: str

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return handler(core_schema) | schema_without_secrets(self.parameter)
