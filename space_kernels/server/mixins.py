"""Adds behaviour to Jupyter's managers, whichever classes the administrator chose for them."""

from typing import TypeVar, cast

Mixin = TypeVar("Mixin")


def subclass(base: type, mixin: type[Mixin]) -> type[Mixin]:
    return cast(type[Mixin], type(base.__name__, (mixin, base), {}))


def extend(manager: object, mixin: type[Mixin]) -> Mixin:
    """Changes the instance, because each extension that is linked applies the config anew, and so
    would undo a change to a setting such as `kernel_manager_class`."""
    manager.__class__ = subclass(type(manager), mixin)
    return cast(Mixin, manager)
