"""Gives the extension's functions Python's manners.

Importing this wraps each in a Python function, which help() and inspect.signature() understand.
Where nanobind would list every C++ signature, the wrapper says which argument is wrong.
"""

import ast
import collections.abc
import enum
import inspect
import re
from collections.abc import Callable
from typing import Any

from . import _core

Parameter = inspect.Parameter

# The operators return NotImplemented, and Python words that error itself.
_WRAPPED_SPECIALS = {"__init__", "__new__", "__call__", "__getitem__"}
# Private functions that take a public one's arguments as they are.
_SPEAKS_FOR = {
    "_define": "compute",
    "_named": "operator",
    "_check": "check",
    "_check_kernel": "check_kernel",
    "_storing": "compile",
    "_Onnx": "Model",
    "_Network": "CompiledModel",
}
_WORDS = {
    "int": "an integer",
    "float": "a number",
    "str": "a string",
    "bytes": "bytes",
    "None": "None",
    "DType": "a type such as warpfold.f32, numpy.float32 or torch.float32",
    "Callable": "a function",
    "Mapping": "a dict",
    "tuple": "a tuple",
    "Sequence": "a list",
}
_CLASSES: dict[str, Any] = {
    "None": type(None),
    "Callable": collections.abc.Callable,
    "Mapping": collections.abc.Mapping,
    **{kind.__name__: kind for kind in (bool, str, bytes, list)},
}


def _a(name: str) -> str:
    return ("an " if name[0] in "AEIOUaeiou" else "a ") + name


def kind_of(value: object) -> str:
    """Such as "a str", for a message."""
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    own = package in ("builtins", "warpfold")
    return "None" if value is None else _a(kind.__name__ if own else f"{package}.{kind.__name__}")


def _choices(annotation: ast.expr) -> list[tuple[str, list[ast.expr]]]:
    """The name and the parameters of each type in a union."""
    if isinstance(annotation, ast.BinOp):
        return _choices(annotation.left) + _choices(annotation.right)
    if not isinstance(annotation, ast.Subscript):
        return [(ast.unparse(annotation), [])]
    inner = annotation.slice
    return [
        (ast.unparse(annotation.value), inner.elts if isinstance(inner, ast.Tuple) else [inner])
    ]


def _has_items(value: object) -> bool:
    is_text = isinstance(value, str | bytes | dict)
    return hasattr(value, "__len__") and hasattr(value, "__getitem__") and not is_text


def _is_a(name: str, value: Any) -> bool:
    if name in ("Sequence", "tuple"):
        return _has_items(value)
    if name in ("int", "float"):
        return hasattr(value, f"__{'index' if name == 'int' else name}__") and not _has_items(value)
    if name == "DType":
        try:
            _core.DType(value)
        except (TypeError, _core.InputError):
            return False
        return True
    return isinstance(value, _CLASSES.get(name, getattr(_core, name, object)))


def _fault(annotation: ast.expr, value: Any, place: str) -> str | None:
    """What is wrong with a value, or with the first of its items that is."""
    choices = _choices(annotation)
    for name, inner in choices:
        if not _is_a(name, value):
            continue
        if name == "tuple" and len(value) != len(inner):
            return f"{place} must have {len(inner)} items, not {len(value)}"
        if name == "Mapping":
            items = [(inner[0], key, f"each key of {place}") for key in value]
            items += [(inner[1], item, f"{place}[{key!r}]") for key, item in value.items()]
        elif name in ("Sequence", "tuple"):
            items = [(inner[i % len(inner)], x, f"{place}[{i}]") for i, x in enumerate(value)]
        else:
            return None
        return next(filter(None, (_fault(*item) for item in items)), None)
    *others, last = dict.fromkeys(_WORDS.get(name) or _a(name) for name, _ in choices)
    wanted = f"{', '.join(others)} or {last}" if others else last
    names_type = isinstance(value, str | type) and choices[0][0] == "DType"
    fault = f"{place} must be {wanted}, not {repr(value) if names_type else kind_of(value)}"
    if place.startswith("shape[") and choices[0][0] == "Expr" and isinstance(value, str | None):
        return f"{fault}. A size that is known only at run time is a Var, such as Var('rows')"
    return fault


class _Text(str):
    """An annotation or a default that a signature shows as it is written."""

    def __repr__(self) -> str:
        return str(self)


def _signature(text: str, defaults: tuple[Any, ...] | None) -> inspect.Signature:
    """From nanobind's text, in which \\N stands for a default and \\=N for the text of one."""
    text = re.sub(r"warpfold\._core\.|collections\.abc\.|typing\.", "", text)
    text = text.replace("DType | object", "DType")
    text = re.sub(r"\\(=?)(\d+)", r"_default(\2, '\1')", text)
    function = ast.parse(text + ": ...").body[0]
    assert isinstance(function, ast.FunctionDef)
    given = function.args

    def default(node: ast.expr | None) -> Any:
        if not isinstance(node, ast.Call):
            return ast.literal_eval(node) if node else Parameter.empty
        position, is_text = map(ast.literal_eval, node.args)
        value = (defaults or ())[position]
        return _Text(value) if is_text else value

    def shown(node: ast.expr | None) -> Any:
        return _Text(ast.unparse(node)) if node else Parameter.empty

    kinds: list[tuple[ast.arg, Any]] = [(x, Parameter.POSITIONAL_ONLY) for x in given.posonlyargs]
    kinds += [(x, Parameter.POSITIONAL_OR_KEYWORD) for x in given.args]
    values = [*[None] * (len(kinds) - len(given.defaults)), *given.defaults]
    if given.vararg:
        kinds.append((given.vararg, Parameter.VAR_POSITIONAL))
        values.append(None)
    kinds += [(x, Parameter.KEYWORD_ONLY) for x in given.kwonlyargs]
    parameters = [
        Parameter(x.arg, kind, default=default(value), annotation=shown(x.annotation))
        for (x, kind), value in zip(kinds, values + given.kw_defaults, strict=True)
    ]
    return inspect.Signature(parameters, return_annotation=shown(function.returns))


def _complaint(forms: list[inspect.Signature], args: Any, kwargs: Any) -> str:
    """Judges the call as one of the forms that take its arguments' number and names."""
    bound, refusals = [], []
    for form in forms:
        try:
            bound.append(form.bind(*args, **kwargs))
        except TypeError as refusal:
            refusals.append(str(refusal))
    if not bound:
        return refusals[0]
    for name, value in bound[0].arguments.items():
        parameters = [call.signature.parameters.get(name) for call in bound]
        texts = [x.annotation for x in parameters if x and x.annotation is not Parameter.empty]
        if not texts:
            continue
        if parameters[0] and parameters[0].kind == Parameter.VAR_POSITIONAL:
            texts = [f"Sequence[{texts[0]}]"]
        if fault := _fault(ast.parse(" | ".join(texts), mode="eval").body, value, name):
            return fault
    return "a number is out of range, or a list has the wrong length"


def _wrapped(native: Any, label: str) -> Callable[..., Any]:
    overloads = native.__nb_signature__
    if native.__name__ == "__new__":
        overloads = overloads[1:]  # The first is for pickle.
    forms = [_signature(text, defaults) for text, _, defaults in overloads]

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return native(*args, **kwargs)
        except TypeError as error:
            if not str(error).startswith(f"{native.__name__}(): incompatible function arguments"):
                raise
            complaint = _complaint(forms, args, kwargs)
        except RuntimeError as error:
            if "bad_cast" not in str(error) and "bad cast" not in str(error):
                raise
            complaint = "a function that it was given returned the wrong type"
        raise TypeError(f"{label}(): {complaint}")

    docs = [doc or "" for _, doc, _ in overloads]
    if len(forms) == 1:
        wrapper.__dict__["__signature__"] = forms[0]
    else:
        docs = [f"{label}{form}\n    {doc}".rstrip() for form, doc in zip(forms, docs, strict=True)]
    wrapper.__doc__ = "\n".join(docs) or None
    wrapper.__name__, wrapper.__qualname__ = native.__name__, native.__qualname__
    wrapper.__module__ = native.__module__
    return wrapper


def _wrap_class(kind: type, label: str) -> None:
    for name, member in list(vars(kind).items()):
        if hasattr(member, "__nb_signature__") and (name[0] != "_" or name in _WRAPPED_SPECIALS):
            is_constructor = name in ("__init__", "__new__")
            wrapper = _wrapped(member, label if is_constructor else f"{label}.{name}")
            is_method = type(member).__name__ == "nb_method"
            setattr(kind, name, wrapper if is_method else staticmethod(wrapper))


def _wrap_extension() -> None:
    for name, value in list(vars(_core).items()):
        label = _SPEAKS_FOR.get(name, name)
        if label.startswith("_"):
            continue
        if hasattr(value, "__nb_signature__"):
            setattr(_core, name, _wrapped(value, label))
        elif isinstance(value, type) and not issubclass(value, enum.Enum | BaseException):
            _wrap_class(value, label)


_wrap_extension()
