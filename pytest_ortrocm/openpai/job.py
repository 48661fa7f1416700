"""An OpenPAI job file, and the filling in of its ``@@key@@`` placeholders."""

import re
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

import yaml

from pytest_ortrocm.errors import InputError
from pytest_ortrocm.files import read_text
from pytest_ortrocm.redaction import HIDDEN

STRING = "tag:yaml.org,2002:str"
INTEGER = "tag:yaml.org,2002:int"


def _scalars(node: yaml.Node, seen: set[int]) -> Iterator[yaml.ScalarNode]:
    if id(node) in seen:  # an alias
        return
    seen.add(id(node))
    if isinstance(node, yaml.ScalarNode):
        yield node
    else:
        for item in node.value:
            for child in item if isinstance(item, tuple) else [item]:
                yield from _scalars(child, seen)


def _child(node: yaml.Node | None, name: str) -> yaml.Node | None:
    pairs = node.value if isinstance(node, yaml.MappingNode) else []
    return next((value for key, value in pairs if key.value == name), None)


def _secrets(root: yaml.Node | None) -> Iterator[yaml.ScalarNode]:
    secrets = _child(root, "secrets")
    if isinstance(secrets, yaml.MappingNode):
        for _, secret in secrets.value:
            yield from _scalars(secret, set())


def _compose(path: Path, text: str) -> yaml.MappingNode:
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may hold a secret
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InputError(f"{path}: {line}not YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{path}: not YAML: it has control characters, or is nested too deeply") from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path}: expected a job, with keys such as 'name' and 'taskRoles'")
    return root


def fill(path: Path, job_name: str, values: Mapping[str, str], *, hide: bool = False) -> str:
    """The job's text. Values go in after parsing, so that none can change its structure.

    With ``hide``, the values and the job's ``secrets`` are left out.
    """
    if not re.fullmatch(r"[a-zA-Z0-9_-]{1,255}", job_name):
        raise InputError(f"job name {job_name!r:.80}: OpenPAI allows up to 255 letters, digits, '_' and '-'")
    if hide:
        values = dict.fromkeys(values, HIDDEN)
    values = {**values, "job_name": job_name}
    fence = f"x{uuid.uuid4().hex}"  # stands for @@, with which a YAML value cannot start
    placeholder = re.compile(rf"{fence}(\w+?){fence}")
    root = _compose(path, re.sub(r"@@(\w+)@@", rf"{fence}\1{fence}", read_text(path)))
    for node in _scalars(root, set()):
        keys = placeholder.findall(node.value)
        unfilled = [key for key in keys if key not in values]
        if unfilled:
            raise InputError(
                f"{path}: line {node.start_mark.line + 1}: nothing fills @@{unfilled[0]}@@; "
                f"add --yaml-sub-env {unfilled[0]} VAR"
            )
        if keys:
            is_bare = not node.style and placeholder.sub("", node.value) == "" and keys != ["job_name"]
            node.value = placeholder.sub(lambda match: values[match[1]], node.value)
            if is_bare and re.fullmatch("0|-?[1-9][0-9]{0,8}", node.value):
                node.tag = INTEGER
            else:
                node.tag = STRING
                node.style = '"'
    if getattr(_child(root, "name"), "value", None) != job_name:
        raise InputError(f'{path}: the job\'s name is not {job_name!r}; write name: "@@job_name@@"')
    if hide:
        for node in _secrets(root):
            node.tag = STRING
            node.value = HIDDEN
    return str(yaml.serialize(root, Dumper=yaml.SafeDumper, width=2**30))


def secret_values(text: str) -> list[str]:
    """What a filled-in job has under ``secrets``."""
    return [node.value for node in _secrets(yaml.compose(text, yaml.SafeLoader))]
