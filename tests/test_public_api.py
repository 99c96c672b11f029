"""The names that the released manual shows still exist, and the public API has docstrings."""

import importlib
import inspect
import json
import pkgutil

import pytest

from tests.helpers import DATA_DIRECTORY

# Each documented name, with its documented parameters. Entries may be added, but not removed.
DOCUMENTED_NAMES = json.loads((DATA_DIRECTORY / "documented_names.json").read_text("utf-8"))
PUBLIC_MODULES = sorted({name.partition(":")[0] for name in DOCUMENTED_NAMES})


@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_documented_names_keep_their_parameters(module_name):
    names = [name for name in DOCUMENTED_NAMES if name.startswith(f"{module_name}:")]
    for name in names:
        value = pkgutil.resolve_name(name)
        expected_parameters = DOCUMENTED_NAMES[name]
        if expected_parameters:
            parameters = inspect.signature(value).parameters
            assert [parameter for parameter in parameters if parameter in expected_parameters] == expected_parameters, (
                name
            )


def iterate_public_objects(module):
    """Yield each exported class and function of `module`, and each public method and property of those classes."""
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value) or inspect.isfunction(value):
            yield name, value
        if inspect.isclass(value):
            for member_name, member in vars(value).items():
                if not member_name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
                    yield f"{name}.{member_name}", member


@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_public_names_have_docstrings(module_name):
    public_objects = dict(iterate_public_objects(importlib.import_module(module_name)))
    assert public_objects
    assert [name for name, value in public_objects.items() if not inspect.getdoc(value)] == []


@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_public_signatures_can_be_inspected(module_name):
    for name, value in iterate_public_objects(importlib.import_module(module_name)):
        if inspect.isfunction(value):
            assert inspect.signature(value).return_annotation is not inspect.Signature.empty, name
