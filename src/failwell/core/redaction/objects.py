"""What can be shown of a dataclass, a pydantic model or a Django model without calling its repr."""

import dataclasses
import sys


def _is(value: object, module: str, name: str) -> bool:
    """By its type, since asking a lazy object for its class would load it."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def shown_fields(value: object) -> dict[str, object] | None:
    """Those that its class does not keep out of a repr. ``None`` for any other object."""
    kind = type(value)
    if dataclasses.is_dataclass(kind):
        names = [one.name for one in dataclasses.fields(kind) if one.repr]
    elif _is(value, "pydantic.main", "BaseModel") or _is(value, "pydantic.v1", "BaseModel"):
        declared = getattr(kind, "model_fields" if hasattr(kind, "model_fields") else "__fields__")
        names = [name for name, one in declared.items() if getattr(one, "field_info", one).repr]
    else:
        return None
    own = attributes(value)
    return {name: own[name] for name in names if name in own}


def attributes(value: object) -> dict[str, object]:
    """Those in slots too, for a dataclass."""
    own = dict(getattr(value, "__dict__", {}))
    if dataclasses.is_dataclass(kind := type(value)) and hasattr(kind, "__slots__"):
        own |= {one.name: getattr(value, one.name, None) for one in dataclasses.fields(kind)}
    return own


def primary_key(value: object) -> tuple[list[str], object] | None:
    """A Django model's, after the names of the fields that hold it."""
    if not _is(value, "django.db.models", "Model"):
        return None
    key = value.pk  # type: ignore[attr-defined]
    return [name for name, one in vars(value).items() if one is key], key
