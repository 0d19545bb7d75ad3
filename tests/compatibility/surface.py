"""Describe the public surface, and compare a release's description with today's.

A description maps each name to a list of facts about it. Names and facts may be added, but none
may go. The exception is `required`, which may go but may not be added.

Everything here is found through public names, so it works on any version of Moorage.
"""

import dataclasses
import importlib
import inspect
import json
import os
import pkgutil
import re
import runpy
import subprocess
import sys
import typing
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import httpx
import typer

import moorage

REQUIRED = "required"
SUPPLIED = ("sagemaker_huggingface_inference_toolkit", "sagemaker_inference", "mms")
_TESTS = str(Path(__file__).parents[1])
_SCRIPT = f"""
import json
import sys

sys.path.append({_TESTS!r})
from compatibility import surface

def model_fn(model_dir):
    return "no model"

def transform_fn(model, body, content_type, accept, context):
    return json.dumps(surface.supplied_modules(context))
"""


def breaking_changes(released, current):
    """One line for each change that would break a user of the release."""
    changes = [f"{name} is gone" for name in released if name not in current]
    for name, facts in current.items():
        if name in released:
            lost = [fact for fact in released[name] if fact not in facts and fact != REQUIRED]
            changes += [f"{name} had '{fact}', and now has {facts}" for fact in lost]
        # A parameter is named after its function or command, and a space.
        owner_is_old = name.rpartition(" ")[0] in released
        if owner_is_old and REQUIRED in facts and REQUIRED not in released.get(name, ()):
            changes.append(f"{name} has become required")
    return changes


def python_api():
    found = {}
    for module in (moorage, moorage.mlflow, moorage.spark):
        for name in module.__all__:
            found |= _describe(f"{module.__name__}.{name}", getattr(module, name))
    # Users receive this type in a callback, though it has no public name.
    callback, _ = typing.get_args(typing.get_type_hints(moorage.batch)["on_progress"])
    (progress,), _ = typing.get_args(callback)
    return found | _class("moorage.batch.on_progress", progress)


def _describe(name, value):
    if inspect.isclass(value):
        return _class(name, value)
    if callable(value):
        return {name: ["callable"]} | _parameters(name, value)
    return {name: [f"equals {value!r}"]}


def _class(name, cls):
    bases = [base.__name__ for base in cls.__mro__[1:-1] if base.__module__ == "builtins"]
    found = {name: ["class", *(f"extends {base}" for base in bases)]}
    # Users get instances of the other public classes, but never build one.
    if dataclasses.is_dataclass(cls) or not name.startswith("moorage."):
        found |= _parameters(name, cls)
    if dataclasses.is_dataclass(cls):
        found |= {f"{name}.{field.name}": ["attribute"] for field in dataclasses.fields(cls)}
    elif inspect.isfunction(cls.__init__):
        assigned = re.findall(r"self\.([a-z]\w*)(?::.*)? = ", inspect.getsource(cls.__init__))
        found |= {f"{name}.{attribute}": ["attribute"] for attribute in assigned}
    own = [base for base in cls.__mro__ if base.__module__ != "builtins"]
    for member, value in (item for base in reversed(own) for item in vars(base).items()):
        if member in ("__enter__", "__exit__", "__fspath__", "__str__"):
            found[f"{name}.{member}"] = ["callable"]
        elif member.startswith("_"):
            continue
        elif inspect.isroutine(value):
            found |= _describe(f"{name}.{member}", getattr(cls, member))
        else:
            found[f"{name}.{member}"] = ["attribute"]
    return found


def _parameters(name, function):
    found = {}
    with suppress(ValueError):  # A class that inherits a built-in constructor has no signature.
        parameters = inspect.signature(function, eval_str=True).parameters.values()
        for position, parameter in enumerate(parameters):
            found |= {f"{name} {key}": facts for key, facts in _parameter(position, parameter)}
    return found


def _parameter(position, parameter):
    if parameter.kind is parameter.VAR_POSITIONAL:
        yield "*", [f"position {position}"]
    elif parameter.kind is not parameter.VAR_KEYWORD:
        facts = [f"position {position}"] * (parameter.kind is not parameter.KEYWORD_ONLY)
        facts += ["keyword"] * (parameter.kind is not parameter.POSITIONAL_ONLY)
        required = parameter.default is parameter.empty
        yield parameter.name, [*facts, REQUIRED if required else f"default {parameter.default!r}"]
    elif typing.get_origin(parameter.annotation) is typing.Unpack:
        (keywords,) = typing.get_args(parameter.annotation)
        for key in keywords.__annotations__:
            yield key, ["keyword", *[REQUIRED] * (key in keywords.__required_keys__)]
    else:
        yield "**", []


def commands():
    """This runs in a process of its own, because the command sets up logging."""
    code = f"import sys; sys.path.append({_TESTS!r}); from compatibility import surface"
    program = [sys.executable, "-c", f"{code}; surface.print_commands()"]
    return json.loads(subprocess.check_output(program))


def print_commands():
    """Run `python -m moorage`, and take the application just before it parses anything."""
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as call:
        runpy.run_module("moorage", run_name="__main__")
    top, found = typer.main.get_command(call.call_args.args[0]), {}
    for name, command in {"moorage": top, **top.commands}.items():
        found[name] = ["command"]
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for each in command.params:
            facts = [REQUIRED if each.required else f"default {each.default!r}"]
            facts += [f"type {each.bare_type()}"]
            facts += ["repeats"] * (each.multiple or each.nargs == -1)
            variables = [each.envvar] if isinstance(each.envvar, str) else each.envvar or ()
            facts += [f"variable {variable}" for variable in variables]
            if each in arguments:
                found[f"{name} argument-{arguments.index(each) + 1}"] = facts
                continue
            facts += ["takes no value" if each.is_flag else "takes a value"]
            found |= {f"{name} {flag}": facts for flag in (*each.opts, *each.secondary_opts)}
    print(json.dumps(found))


def option_values(model):
    """The values of each option that takes one of a few, as its refusal lists them."""
    found = {}
    for option in ("dtype", "quantize", "engine", "task", "target", "runtime"):
        try:
            moorage.check(model, **{option: "?"})
        except moorage.MoorageError as error:
            found[option] = re.search(r"Accepted: (.*)\.$", error.finding.fix)[1].split(", ")
    return found


def finding_codes(candidates):
    """Describe those of the candidates that `explain` knows."""
    found = {}
    for code in candidates:
        with suppress(moorage.MoorageError):
            (page,) = moorage.explain(code=code).findings
            found[code] = [f"category {page.category}", f"severity {page.severity}"]
    return found


def routes(url):
    """The routes and the schemas of their bodies, from the OpenAPI document."""
    document = httpx.get(f"{url}/openapi.json").json()
    found = {path: list(map(str.upper, methods)) for path, methods in document["paths"].items()}
    for name, schema in document["components"]["schemas"].items():
        found[name] = ["schema"]
        for key, field in schema.get("properties", {}).items():
            facts = [REQUIRED] * (key in schema.get("required", ()))
            facts += [f"default {field['default']!r}"] if "default" in field else []
            found[f"{name} {key}"] = facts + list(_accepted(field))
    return found


def _accepted(field):
    for option in field.get("anyOf", [field]):
        yield from (f"value {value}" for value in option.get("enum", ()))
        for key in ("$ref", "type", "const"):
            if key in option:
                yield f"{key} {option[key]}"


def describe(folder, variable_names, codes):
    """Each part of the surface, by name. `folder` holds the generated models.

    Variables and finding codes cannot be listed through public names, so candidates are given.
    """
    with _script_server(folder) as (url, read):
        reply = httpx.post(f"{url}/invocations", json={}, timeout=120).raise_for_status()
        return {
            "python": python_api(),
            "commands": commands(),
            "option_values": option_values(folder / "alphabet"),
            "variables": {name: ["read"] for name in sorted(read.intersection(variable_names))},
            "routes": routes(url),
            "supplied_modules": json.loads(reply.text.replace(str(folder), "BASE_DIR")),
            "finding_codes": finding_codes(codes),
        }


def supplied_modules(context):
    """This runs in a user's script, which alone can import the toolkit's modules."""
    found = {f"context.{name}": ["attribute"] for name in dir(context) if name[0] != "_"}
    modules = [importlib.import_module(name) for name in SUPPLIED]
    for package in list(modules):
        listed = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        modules += [importlib.import_module(each.name) for each in listed]
    for module in modules:
        found[module.__name__] = ["module"]
        for name in getattr(module, "__all__", None) or _defined_in(module):
            found |= _describe(f"{module.__name__}.{name}", getattr(module, name))
    return found


def _defined_in(module):
    """Functions with a leading underscore count too, as scripts call some of the toolkit's."""
    source = Path(module.__file__).read_text("utf-8")
    return [
        "".join(name) for name in re.findall(r"(?m)^(?:def|class) (\w+)|^([^\W_]\w*) =", source)
    ]


@contextmanager
def _script_server(folder):
    """Serve a script that describes the supplied modules, and note the variables read."""
    (folder / "model" / "code").mkdir(parents=True)
    (folder / "model" / "code" / "inference.py").write_text(_SCRIPT)
    read, lookup = set(), type(os.environ).__getitem__

    def noting(environment, name):
        try:
            return lookup(environment, name)
        except KeyError:
            # Only the unset ones, since starting a process reads all that are set.
            read.add(name)
            raise

    unset = re.compile("(SAGEMAKER|HF_MODEL|HF_TASK|HF_API|MOORAGE_API)")
    clean = {name: value for name, value in os.environ.items() if not unset.match(name)}
    with (
        mock.patch.dict(os.environ, clean, clear=True),
        mock.patch.object(type(os.environ), "__getitem__", noting),
    ):
        # The server reads the most variables when it is given neither a model nor a port.
        os.environ |= {"SAGEMAKER_BASE_DIR": str(folder), "SAGEMAKER_BIND_TO_PORT": "0"}
        server = moorage.serve(host="127.0.0.1", background=True)
    with server:
        yield server.url, read
