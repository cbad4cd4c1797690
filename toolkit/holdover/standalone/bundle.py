"""Gathering the package's source that some names need into one module, comments and all."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib.resources import files

from holdover.standalone import stand_ins

_REPLACED = ("pydantic", "holdover.settings")
_QUALIFIER = "private"  # the one module that others import whole
_NEVER_CALLED = ("__str__", "__init_subclass__")


@dataclass
class Piece:
    """A statement, with the blank lines and comments before it and a docstring after it."""

    name: str
    text: str
    nodes: list[ast.AST]
    members: list["Piece"] = field(default_factory=list)  # of a class whose unused ones can be left out
    is_kept: bool = False

    def source(self) -> str:
        members = "".join(member.text for member in self.members if member.is_kept)
        has_docstring = self.text.rstrip().endswith('"""')
        return self.text + (members if has_docstring else members.lstrip("\n"))


def _name(node: ast.stmt) -> str:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
    return ""


def _is_a_record(node: ast.ClassDef) -> bool:
    """Whether the order of its fields matters."""
    return bool(node.decorator_list) or any(ast.unparse(base) in ("NamedTuple", "enum.Enum") for base in node.bases)


def _pieces(body: list[ast.stmt], lines: list[str], start: int) -> Iterator[Piece]:
    for node, following in zip(body, [*body[1:], None], strict=True):
        end = (following if isinstance(following, ast.Expr) else node).end_lineno or start
        if isinstance(node, ast.ClassDef) and not _is_a_record(node):
            head = (node.body[0].end_lineno or start) if ast.get_docstring(node) else node.lineno
            members = list(_pieces(node.body, lines, head))
            yield Piece(node.name, "".join(lines[start:head]), [*node.bases], members)
        elif _name(node):
            yield Piece(_name(node), "".join(lines[start:end]), [node])
        start = end


class Module:
    def __init__(self, name: str) -> None:
        self.path = name.removeprefix("holdover.").replace(".", "/") + ".py"
        text = files("holdover").joinpath(self.path).read_text(encoding="utf-8")
        tree = ast.parse(text)
        self.pieces = {piece.name: piece for piece in _pieces(tree.body, text.splitlines(keepends=True), 0)}
        self.imports = {
            alias.asname or alias.name: (getattr(node, "module", ""), alias)
            for node in tree.body
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias in node.names
        }


class Bundle:
    """`roots` are dotted names. A class keeps the members that kept code reads, and those named in `attributes`."""

    def __init__(self, roots: Iterable[str], attributes: Iterable[str] = ()) -> None:
        self.attributes = set(attributes)
        self._modules: dict[str, Module] = {}
        self._imports: dict[str, set[str]] = defaultdict(set)  # by the module that they are from, if any
        for root in roots:
            module, _, name = root.rpartition(".")
            self._need(self._module(module), name)
        while members := list(self._needed_members()):
            for owner, member in members:
                self._keep(owner, member)

    def _module(self, name: str) -> Module:
        if name not in self._modules:
            self._modules[name] = Module(name)
        return self._modules[name]

    def _origin(self, module: Module, name: str) -> str:
        origin, alias = module.imports[name]
        if origin in _REPLACED and hasattr(stand_ins, name):
            return stand_ins.__name__
        return f"{origin}.{alias.name}" if name == _QUALIFIER else origin

    def _need(self, module: Module, name: str) -> None:
        if name in module.pieces:
            self._keep(module, module.pieces[name])
        elif name in module.imports:
            origin = self._origin(module, name)
            if origin.startswith("holdover"):
                self._need(self._module(origin), name)
            else:
                self._imports[origin].add(ast.unparse(module.imports[name][1]))

    def _keep(self, module: Module, piece: Piece) -> None:
        if piece.is_kept:
            return
        piece.is_kept = True
        for node in (each for root in piece.nodes for each in ast.walk(root)):
            if isinstance(node, ast.Name):
                self._need(module, node.id)
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == _QUALIFIER:
                self._need(self._module(self._origin(module, _QUALIFIER)), node.attr)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                self.attributes.add(node.attr)

    def _needed_members(self) -> Iterator[tuple[Module, Piece]]:
        for module in self._modules.values():
            members = [member for piece in module.pieces.values() if piece.is_kept for member in piece.members]
            for member in members:
                is_special = member.name.startswith("__") and member.name not in _NEVER_CALLED
                if not member.is_kept and (is_special or member.name in self.attributes):
                    yield module, member

    def _in_order(self) -> list[Module]:
        """Each after those that it imports."""
        order: list[Module] = []

        def visit(module: Module | None) -> None:
            if module is not None and module not in order:
                for name in module.imports:
                    visit(self._modules.get(self._origin(module, name)))
                order.append(module)

        for module in self._modules.values():
            visit(module)
        return order

    def imports(self) -> str:
        whole = [f"import {name}\n" for name in sorted(self._imports[""])]
        parts = [f"from {name} import {', '.join(sorted(each))}\n" for name, each in self._imports.items() if name]
        return "".join([*whole, *sorted(parts)])

    def source(self) -> str:
        sections = []
        names: list[str] = []
        for module in self._in_order():
            kept = [piece for piece in module.pieces.values() if piece.is_kept]
            names += [piece.name for piece in kept]
            if kept:
                code = "".join(piece.source() for piece in kept).lstrip("\n")
                code = re.sub(rf"\b{_QUALIFIER}\.(?=\w)", "", code)
                sections.append(f"# ---- From {module.path}\n\n{code}")
        assert len(set(names)) == len(names), "two modules define one name"
        return "\n\n".join(sections)
