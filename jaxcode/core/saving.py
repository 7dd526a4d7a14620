"""Models on disk: an npz archive of arrays, with a JSON description of the tree around them."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxcode.core import files

FORMAT_VERSION = 1

_DESCRIPTION = "description"
_LIBRARY_CLASSES: dict[str, type] = {}


class Saveable(eqx.Module):
    """A part of a model. The library's own are saved by class name, so those names are fixed."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("jaxcode."):
            _LIBRARY_CLASSES[cls.__name__] = cls


def save(path: str | os.PathLike[str], model: Saveable) -> None:
    """Write a model to exactly `path`. A failure leaves any earlier file there as it was."""
    if not isinstance(model, Saveable):
        raise ValueError(
            f"model must be a jaxcode model, not a {type(model).__name__}; "
            "call save(path, fit.model)."
        )
    arrays: dict[str, Any] = {}
    tree = _describe(model, "model", arrays)
    description = {"format": "jaxcode", "version": FORMAT_VERSION, "model": tree}
    arrays[_DESCRIPTION] = np.array(json.dumps(description))
    files.write(path, arrays)


def load(path: str | os.PathLike[str], *, custom: Iterable[type] | Mapping[str, type] = ()) -> Any:
    """Read a model that `save` wrote. `custom` lists your own classes in it, such as a penalty."""
    classes: Any = [custom] if isinstance(custom, type) else custom
    if not isinstance(classes, Mapping):
        classes = {cls.__name__: cls for cls in classes}
    damaged = f"{path} is damaged, or is not a saved jaxcode model"
    with open(path, "rb") as file:
        try:
            arrays = files.read(file)
            description = json.loads(str(arrays[_DESCRIPTION]))
            version, tree = int(description["version"]), description["model"]
        except files.UNREADABLE as error:
            raise ValueError(f"{damaged}; save it again.") from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this "
            "jaxcode reads; upgrade jaxcode."
        )
    try:
        return _rebuild(tree, arrays, classes)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{damaged}: its description does not fit ({error}).") from error


def _describe(node: Any, name: str, arrays: dict[str, Any]) -> Any:
    """The JSON form of `node`. Its arrays go into `arrays`, under their dotted names."""
    if eqx.is_array(node):
        arrays[name] = np.asarray(node)
        return {"array": name}
    if isinstance(node, eqx.Module):
        cls = type(node)
        kind = "class" if _LIBRARY_CLASSES.get(cls.__name__) is cls else "custom"
        fields = {
            field.name: _describe(getattr(node, field.name), f"{name}.{field.name}", arrays)
            for field in dataclasses.fields(node)
        }
        return {kind: cls.__name__, "fields": fields}
    if type(node) in (tuple, list):
        items = [_describe(item, f"{name}.{i}", arrays) for i, item in enumerate(node)]
        return {type(node).__name__: items}
    if node is None or isinstance(node, bool | int | float | str):
        return node
    raise ValueError(
        f"{name} is a {type(node).__name__}, which cannot be saved; "
        "keep only arrays, numbers, text, tuples and lists in fields."
    )


def _rebuild(node: Any, arrays: Mapping[str, np.ndarray], custom: Mapping[str, type]) -> Any:
    if not isinstance(node, dict):
        return node
    if "array" in node:
        array = arrays[node["array"]]
        # Without x64, JAX would round float64 away; NumPy keeps it for the next save.
        fits = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
        return jnp.asarray(array) if fits else array
    for sequence in (tuple, list):
        if sequence.__name__ in node:
            return sequence(_rebuild(item, arrays, custom) for item in node[sequence.__name__])
    cls = _find_class(node, custom)
    names = {field.name for field in dataclasses.fields(cls)}
    if names != set(node["fields"]):
        raise TypeError(f"{cls.__name__} has the fields {sorted(names)}")
    module = object.__new__(cls)
    for name, value in node["fields"].items():
        object.__setattr__(module, name, _rebuild(value, arrays, custom))
    return module


def _find_class(node: dict[str, Any], custom: Mapping[str, type]) -> Any:
    if "class" in node:
        name, known, remedy = node["class"], _LIBRARY_CLASSES, "upgrade jaxcode"
    else:
        name, known, remedy = node["custom"], custom, f"pass custom=[{node['custom']}] to load"
    if name not in known:
        raise ValueError(f"The saved model holds a {name}, which is unknown here; {remedy}.")
    return known[name]
