"""What every table of the rules file shares: frozen, no unknown keys, `-` and `_` alike."""

from collections.abc import Iterator
from typing import Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

REQUIRED: Any = ...
MAX_KEYS = 1000
FIRST_TRIAL = 64  # members of a long list


def key(default: Any, meaning: str, *, restart: bool = False) -> Any:
    """Declare a key. With `restart`, a reload cannot change it."""
    return Field(default, description=meaning, json_schema_extra={"x-restart": True} if restart else None)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", serialize_by_alias=True)

    @model_validator(mode="before")
    @classmethod
    def _one_spelling(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        if len(table) > MAX_KEYS:
            raise ValueError(f"has {len(table):,} keys, and no table has that many")
        spellings: dict[str, str] = {}
        for written in table:
            earlier = spellings.setdefault(written.replace("-", "_"), written)
            if earlier != written:
                raise ValueError(f"has both {earlier} and {written}, which are one key; keep one")
        return {name: table[written] for name, written in spellings.items()}

    @classmethod
    def key_names(cls) -> list[str]:
        """As a file spells them. A key that is a Python keyword has a field of another name."""
        return [field.alias or name for name, field in cls.model_fields.items()]

    @field_validator("*", mode="wrap")
    @classmethod
    def _early_faults_first(cls, value: Any, check: ValidatorFunctionWrapHandler) -> Any:
        """A fault costs far more than a good member, so a long list is tried by ever longer beginnings."""
        length = FIRST_TRIAL
        while isinstance(value, list) and 2 * length < len(value):
            check(value[:length])
            length *= 4
        return check(value)

    def warnings(self) -> Iterator[str]:
        """Settings of this table that are legal, but unlikely to do what was meant."""
        return iter(())

    def sections(self) -> Iterator["Section"]:
        """This table and every table inside it."""
        yield self
        for _, value in self:
            members = (
                value.values() if isinstance(value, dict) else value if type(value) is tuple else [value]
            )
            for member in members:
                if isinstance(member, Section):
                    yield from member.sections()

    def but(self, **changes: Any) -> Self:
        """A copy with some keys replaced by values that are already checked."""
        return self.model_copy(update=changes)

    def overridden(self, changes: dict[str, Any]) -> Self:
        """As a `[[host]]` changes it. Raises ValueError if the keys no longer fit together."""
        return self.but(**changes)

    def keys_needing_restart(self, wanted: Self, prefix: str = "") -> list[str]:
        """The keys that differ in `wanted`, and that a reload cannot change."""
        found = []
        for name, field in type(self).model_fields.items():
            old, new = getattr(self, name), getattr(wanted, name)
            if isinstance(old, Section) and isinstance(new, Section):
                found += old.keys_needing_restart(new, f"{prefix}{name}.")
            elif field.json_schema_extra and old != new:
                found.append(prefix + name)
        return found
