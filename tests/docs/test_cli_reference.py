import pkgutil

from quantab_platform.cli import commands
from quantab_platform.cli.main import COMMANDS
from tests.docs.cli_reference import PAGE, render, walk


def test_the_reference_matches_the_help():
    assert PAGE.read_text(encoding="utf-8") == render(), "Run `python -m tests.docs.cli_reference`."


def test_every_command_and_parameter_has_help():
    missing = []
    for context in walk():
        missing += [context.command_path] if not context.command.help else []
        missing += [
            f"{context.command_path}: {each.name}" for each in context.command.params if not each.help
        ]
    assert missing == []


def test_every_command_module_is_listed_in_the_help():
    assert sorted(module.name for module in pkgutil.iter_modules(commands.__path__)) == sorted(COMMANDS)
