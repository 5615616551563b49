"""Arguments as they were meant: from Python, NumPy, `papermill -p` or YAML."""

import inspect
import os
from collections.abc import Callable, Collection, Iterable
from difflib import get_close_matches
from functools import wraps
from typing import Annotated, Any, ParamSpec, TypeVar, get_origin

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, validate_call
from pydantic.fields import FieldInfo

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _plain(value: Any) -> Any:
    """Unwrap a NumPy or torch scalar, and strip text."""
    if getattr(value, "ndim", None) == 0:
        number = value.item()
        # Rounding reads a 32-bit 0.01 as 0.01, and not as 0.00999999977.
        return float(f"{number:.7g}") if "float32" in str(value.dtype) else number
    return value.strip() if isinstance(value, str) else value


def _number(value: Any) -> Any:
    value = _plain(value)
    if isinstance(value, bool):
        raise ValueError("true and false are not numbers")
    return float(value) if isinstance(value, str) else value


def _text(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value) if type(value) is int else value


def _nothing(value: Any) -> Any:
    return (
        None if isinstance(value, str) and value.strip().lower() in ("none", "null", "") else value
    )


Whole = Annotated[int, BeforeValidator(_number), Field(description="a whole number")]
Number = Annotated[float, BeforeValidator(_number), Field(description="a number")]
Count = Annotated[Whole, Field(ge=0, description="a whole number, 0 or more")]
Size = Annotated[Whole, Field(ge=1, description="a whole number, 1 or more")]
Flag = Annotated[bool, BeforeValidator(_plain), Field(description="true or false")]
Text = Annotated[str, Field(min_length=1, description="a name or a path"), BeforeValidator(_text)]
OR_NONE = BeforeValidator(_nothing)  # lets the text "None" stand for None
MaybeWhole = Annotated[Whole | None, OR_NONE, Field(description="a whole number, or None")]


def _refusal(name: str, value: object, kind: Any) -> ValueError:
    return ValueError(f"{name} is {value!r}. Give {FieldInfo.from_annotation(kind).description}.")


def read(name: str, value: object, kind: Any) -> Any:
    """`value` as the annotated type `kind`, or an error that says what to give."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError:
        raise _refusal(name, value, kind) from None


def choose(name: str, value: object, options: Collection[object]) -> None:
    if value not in list(options):
        raise ValueError(f"Unknown {name} {value!r}. Choose from {', '.join(map(str, options))}.")


def misspelt(name: object, known: Collection[str]) -> str:
    """The message for a parameter that does not exist."""
    close = get_close_matches(str(name).lower(), known, n=1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    return f"Unknown parameter {name!r}. {hint}Choose from {', '.join(known)}."


def checked(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """pydantic's `validate_call` for the arguments that have this module's types, in our words."""
    signature = inspect.signature(function)
    kinds = {name: parameter.annotation for name, parameter in signature.parameters.items()}

    is_closed = all(p.kind is not p.VAR_KEYWORD for p in signature.parameters.values())

    @wraps(function)
    def echo(*args: Any, **keywords: Any) -> Any:  # so that the function's own errors pass through
        return args, keywords

    echo.__annotations__ = {n: k if get_origin(k) is Annotated else Any for n, k in kinds.items()}
    validated = validate_call(echo)

    @wraps(function)
    def call(*args: Any, **keywords: Any) -> Result:
        try:
            args, keywords = validated(*args, **keywords)
        except ValidationError as error:
            for name in keywords.keys() - kinds.keys() if is_closed else ():
                raise TypeError(misspelt(name, [key for key in kinds if key != "self"])) from None
            given = signature.bind(*args, **keywords).arguments
            place = error.errors()[0]["loc"][0]
            name = place if isinstance(place, str) else list(kinds)[place]
            raise _refusal(name, given[name], kinds[name]) from None
        return function(*args, **keywords)

    return call


def read_wholes(name: str, value: object) -> list[int]:
    """One whole number or several, as a list."""
    is_one = (
        isinstance(value, str) or not isinstance(value, Iterable) or not getattr(value, "ndim", 1)
    )
    return [read(name, each, Whole) for each in ([value] if is_one else value)]  # type: ignore[attr-defined]


def read_mask(name: str, mask: object) -> Any:
    import torch

    tensor = torch.as_tensor(mask).cpu()
    if tensor.dtype != torch.bool:
        raise ValueError(
            f"{name} holds {tensor.dtype}. Give a mask of true and false, such as `batch.path` or "
            "`batch.at(position)`."
        )
    return tensor
