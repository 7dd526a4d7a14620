"""Build api.md from the docstrings: `python docs/api.py`."""

import dataclasses
import inspect
import re
from pathlib import Path

import jaxcode as jc

PAGE = Path(__file__).with_suffix(".md")
MODULES = "penalties", "losses", "projections", "metrics", "images", "datasets", "plot", "sklearn"
# Members that other parts of the library call, and that may change.
INTERNAL = {
    *("ordered", "shifted", "unshifted", "standardised", "units_cost", "padded", "gap"),
    *("for_data", "with_layers", "inputs", "hidden", "outputs", "error", "flatness", "layers"),
}


def signature(function):
    """The parameters, without their annotations."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if name not in ("self", "cls")
    ]
    return str(inspect.Signature(parameters))


def prose(thing):
    """A docstring as Markdown, where `Args:` becomes a list."""
    text, _, rest = (inspect.getdoc(thing) or "").partition("\nArgs:\n")
    arguments, _, after = rest.partition("\n\n")
    arguments = re.sub(
        r"^    (\w[\w, ]*): ", r"- `\1`: ", arguments.replace("\n" + 8 * " ", " "), flags=re.M
    )
    return "\n\n".join(part.strip() for part in (text, arguments, after) if part.strip())


def members(cls, listed):
    """The documented methods and properties, apart from those of a base class in `listed`."""
    for name in sorted({name for base in cls.__mro__ for name in vars(base)}):
        owner = next(base for base in cls.__mro__ if name in vars(base))
        inherited = any(base in listed and issubclass(base, owner) for base in cls.__mro__[1:])
        is_ours = owner.__module__.startswith("jaxcode") and not name.endswith("_request")
        if name.startswith("_") or name in INTERNAL or inherited or not is_ours:
            continue
        member = getattr(cls, name)
        if isinstance(member, property) or inspect.isroutine(member):
            call = "" if isinstance(member, property) else signature(member)
            if summary := prose(member).partition("\n\n")[0]:
                yield f"- `{name}{call}`: {' '.join(summary.split())}"


def fields(cls):
    names = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return getattr(cls, "_fields", None) or names or list(getattr(cls, "__members__", ()))


def entry(path, thing, listed):
    if not inspect.isclass(thing):
        return f"### {path}\n\n`{thing.__name__}{signature(thing)}`\n\n{prose(thing)}"
    is_built_by_users = issubclass(thing, jc.core.method.Method | jc.penalties.Penalty)
    if is_built_by_users or "sklearn" in path:
        head = f"`{thing.__name__}{signature(thing.__init__)}`"
    else:
        head = fields(thing) and "Has " + ", ".join(f"`{name}`" for name in fields(thing)) + "."
    own = "" if issubclass(thing, jc.core.method.Method) else "\n".join(members(thing, listed))
    return "\n\n".join(filter(None, [f"### {path}", head, prose(thing), own]))


def build():
    parts = [
        "# API reference",
        "`python docs/api.py` builds this page from the docstrings. `jc` is `jaxcode`.",
        "Every method with an online form has these; the others refuse them:",
        "\n".join(members(jc.core.method.OnlineMethod, ())),
    ]
    for prefix, module in [("jc", jc), *((f"jc.{name}", getattr(jc, name)) for name in MODULES)]:
        parts += [f"## {prefix}", prose(module)]
        things = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
        things = {name: thing for name, thing in things.items() if callable(thing)}
        parts += [entry(f"{prefix}.{n}", t, list(things.values())) for n, t in things.items()]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build(), encoding="utf-8")
