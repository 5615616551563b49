"""What a user may set for a training run: declared once, for `train`, notebooks and grids."""

from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, SkipValidation

from helpers.inputs import arguments
from helpers.inputs.arguments import OR_NONE, Count, Flag, Number, Text, Whole
from helpers.inputs.formats import Format
from helpers.inputs.generators import Source


def _between(low: int, high: int) -> object:
    return Field(ge=low, le=high, description=f"a whole number from {low} to {high}")


MaybeFlag = Annotated[Flag | None, OR_NONE, Field(description="true or false")]
MaybeText = Annotated[Text | None, OR_NONE, Field(description="a name or a path")]
Rate = Annotated[Number, Field(gt=0, le=1)]


class Declared(BaseModel):
    """Fields that are read one by one, so that an error names its field and what to give."""

    model_config = ConfigDict(arbitrary_types_allowed=True, frozen=True)

    @classmethod
    def read_one(cls, name: str, value: object) -> object:
        field = cls.model_fields[name]
        return arguments.read(name, value, Annotated[field.annotation, field])

    @classmethod
    def among(cls, values: Mapping[str, object]) -> Self:
        """From those of the values that are this class's fields; others are passed over."""
        names = [name for name in cls.model_fields if name in values]
        fields = {name: cls.read_one(name, values[name]) for name in names}
        return cls.model_construct(None, **fields)

    def given(self) -> dict[str, object]:
        return {name: value for name, value in self if value is not None}


class Settings(Declared):
    """Changes to a preset. `None` keeps the preset's value. See docs/parameters.md."""

    seed: Annotated[Whole | None, _between(0, 2**32 - 1), OR_NONE] = None
    layers: Annotated[Whole | None, _between(1, 64), OR_NONE] = None
    heads: Annotated[Whole | None, _between(1, 64), OR_NONE] = None
    width: Annotated[Whole | None, _between(2, 4096), OR_NONE] = None
    nodes: Annotated[Whole | None, _between(6, 128), OR_NONE] = None
    edges: Annotated[Whole | None, _between(5, 256), OR_NONE] = None
    family: Annotated[SkipValidation[Source | None], OR_NONE] = None  # the recipe checks it
    order: MaybeText = None
    steps: Annotated[Whole | None, _between(1, 10**9), OR_NONE] = None
    learning_rate: Annotated[
        Rate | None, Field(description="a number above 0 and at most 1"), OR_NONE
    ] = None
    grow: MaybeFlag = None
    sinusoids: MaybeFlag = None
    attn_only: MaybeFlag = None
    norm: MaybeFlag = None
    init: MaybeText = None
    format: Annotated[Format | None, OR_NONE, Field(description="a helpers.Format")] = None


class Options(Declared):
    """Where and how a run is carried out. None of these changes what it learns."""

    checkpoint: MaybeText = None
    snapshot_every: Count = 0
    overwrite: Flag = False
    device: Text = "auto"
