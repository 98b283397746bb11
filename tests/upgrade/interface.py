"""The public interface of whichever space-kernels is installed, as one line for each part.

A line is `PART: WORD ...`. A word is a parameter, a flag or a method. `2:name` may be given as the
second positional argument, and `name!` must be given.
"""

import importlib.metadata
import importlib.resources
import inspect

import click
import yaml

import space_kernels


def parameters(function):
    words = []
    given = inspect.signature(function).parameters.values()
    for place, each in enumerate((each for each in given if each.name != "self"), 1):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            words.append("*" if each.kind is each.VAR_POSITIONAL else "**")
            continue
        words.append(each.name + ("!" if each.default is each.empty else ""))
        if each.kind is not each.KEYWORD_ONLY:
            words[-1] = f"{place}:{words[-1]}"
    return words


def python_names():
    for name in space_kernels.__all__:
        value = getattr(space_kernels, name)
        if not inspect.isclass(value):
            yield name, parameters(value)
            continue
        ours = [each for each in value.__mro__ if each.__module__.startswith("space_kernels")]
        yield name, [each.__name__ for each in value.__mro__[1:] if is_public(each)]
        members = {m for each in ours for m in (*vars(each), *inspect.get_annotations(each))}
        for member in sorted(members):
            if not member.startswith("_") or member in ("__enter__", "__aenter__"):
                found = getattr(value, member, None)
                yield f"{name}.{member}", parameters(found) if inspect.isfunction(found) else []


def is_public(kind):
    """Whether a caller could catch it, or test for it."""
    return issubclass(kind, Exception) and not kind.__name__.startswith("_")


def commands(command, path):
    context, words = click.Context(command), []
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for place, each in enumerate(arguments, 1):
        words.append(f"{place}:ARGUMENT" + "!" * each.required)
    for each in command.params:
        if each not in arguments:
            words += [flag + "!" * each.required for flag in (*each.opts, *each.secondary_opts)]
    yield path, words
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from commands(command.get_command(context, name), f"{path} {name}")


def routes():
    """Another test holds that the description has exactly the routes that the server has."""
    text = (importlib.resources.files("space_kernels") / "server/openapi.yaml").read_text()
    for path, methods in yaml.safe_load(text)["paths"].items():
        yield path, [method.upper() for method in methods if method != "parameters"]


def interface():
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="space-kernels")
    return dict((*python_names(), *commands(script.load(), script.name), *routes()))


if __name__ == "__main__":
    for part, words in interface().items():
        print(f"{part}:", *words)
