"""What a script's source says of it. The number of processes must be chosen before it runs."""

import ast
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

_VARIABLE = "KERAS_BACKEND"
_MOST_FILES = 200
_STARTS_PEERS = re.compile(
    r"\b(init_process_group|distribut(ed|ion)\.initialize|(mp|multiprocessing)\.spawn|hvd\.init"
    r"|MultiWorkerMirroredStrategy|ParameterServerStrategy)$"
)


@dataclass
class Reading:
    """Of the script, and of the modules beside it that it imports."""

    backends: set[str] = field(default_factory=set)
    """Those that it sets."""
    default_backends: set[str] = field(default_factory=set)
    """Those that it sets unless the environment has one."""
    imports_keras: bool = False
    starts_peers: str | None = None
    """The call with which the script's own file starts or joins other processes."""
    a_module_starts_peers: str | None = None


def read_script(arguments: Sequence[str]) -> Reading:
    """`arguments` are what would follow `python`, and name nothing that can be read only once."""
    if arguments[0] == "-m":
        root = Path.cwd()
        waiting = [*_files(root, arguments[1]), *_files(root, f"{arguments[1]}.__main__")]
    else:
        script = Path(arguments[0]).resolve()
        script = script / "__main__.py" if script.is_dir() else script
        root, waiting = script.parent, [script]
    reading, own, seen = Reading(), set(waiting), set[Path]()
    while waiting and len(seen) < _MOST_FILES:
        if (path := waiting.pop(0)) in seen:
            continue
        seen.add(path)
        nodes = _parse(path)
        _note_backends(nodes, reading)
        for folder, module in _imports(nodes, root, path):
            reading.imports_keras |= "keras" in module
            waiting += _files(folder, module)
        if call := next(filter(_STARTS_PEERS.search, (_name(node.func) for node in _calls(nodes))), None):
            if path in own:
                reading.starts_peers = call
            else:
                reading.a_module_starts_peers = call
    return reading


def _parse(path: Path) -> list[ast.AST]:
    """What is wrong with a file is left for the script's interpreter to say."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return list(ast.walk(ast.parse(path.read_bytes())))  # given bytes, it heeds the coding line
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return []


def _files(folder: Path, module: str) -> Iterator[Path]:
    """Those below `folder` that importing `module` runs."""
    for part in filter(str.isidentifier, module.split(".")):
        folder /= part
        yield from filter(Path.is_file, (folder / "__init__.py", folder.with_suffix(".py")))


def _imports(nodes: list[ast.AST], root: Path, path: Path) -> Iterator[tuple[Path, str]]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((root, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(path.parents):
            folder = path.parents[node.level - 1] if node.level else root
            yield from ((folder, f"{node.module or ''}.{alias.name}") for alias in node.names)


def _calls(nodes: list[ast.AST]) -> Iterator[ast.Call]:
    return (node for node in nodes if isinstance(node, ast.Call))


def _name(node: ast.AST) -> str:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([getattr(node, "id", ""), *reversed(parts)])


def _note_backends(nodes: list[ast.AST], reading: Reading) -> None:
    assignments = [(target, node.value) for node in nodes if isinstance(node, ast.Assign) for target in node.targets]

    def texts(value: ast.AST) -> set[str]:
        """A constant, or those that are assigned to a name."""
        values: list[ast.AST] = [value]
        if isinstance(value, ast.Name):
            values = [given for target, given in assignments if _name(target) == value.id]
        return {one.value for one in values if isinstance(one, ast.Constant) and isinstance(one.value, str)}

    def note(key: ast.AST | None, value: ast.AST, into: set[str]) -> None:
        if isinstance(key, ast.Constant) and key.value == _VARIABLE:
            into |= texts(value)

    for target, value in assignments:
        if isinstance(target, ast.Subscript) and _name(target.value).endswith("environ"):
            note(target.slice, value, reading.backends)
    for call in _calls(nodes):
        name, given = _name(call.func), call.args
        if name.endswith("environ.setdefault") and len(given) == 2:
            note(given[0], given[1], reading.default_backends)
        elif name.endswith("config.set_backend") and given:
            reading.backends |= texts(given[0])
        elif name.endswith("environ.update"):
            for keyword in call.keywords:
                note(ast.Constant(keyword.arg), keyword.value, reading.backends)
            if given and isinstance(given[0], ast.Dict):
                for key, value in zip(given[0].keys, given[0].values, strict=True):
                    note(key, value, reading.backends)
