"""No Rust module imports another in a circle, be it a file or a folder."""

import graphlib
import re

import pytest
from support.processes import TESTS

NOT_CODE = re.compile(r"""//[^\n]*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL)
USE = re.compile(r"\b(pub(?:\([^)]*\))? )?use ([^;]+);")
INLINE_MODULE = re.compile(r"(#\[cfg\(test\)\]\s*)?\bmod (\w+) \{")


def paths_in(tree):
    """Each path of a `use`, with the name that it gets."""
    prefixes, path = [()], ()
    for word, alias in re.findall(r"(\w+|[{},*])(?: as (\w+))?", tree + ","):
        if word == "{":
            prefixes.append(path)
        elif word not in ",}":
            path, name = (*path, word), alias or word
        else:
            if len(path) > len(prefixes[-1]):
                yield name, path
            if word == "}":
                prefixes.pop()
            path = prefixes[-1]


def flattened(code):
    """A file's code without its tests, and as if its inline modules were not nested."""
    while found := INLINE_MODULE.search(code):
        end, depth = found.end(), 1
        while depth:
            end, depth = end + 1, depth + {"{": 1, "}": -1}.get(code[end], 0)
        body = re.sub(r"(?<!::)\bsuper::", "self::", code[found.end() : end - 1])
        body = "" if found[1] else body.replace("self::super::", "super::")
        code = code[: found.start()] + body + code[end:]
    return code


def imports_in(source):
    """Each pair of a module and one that defines something which it uses, outside its tests."""
    code = {}
    for file in set(source.rglob("*.rs")) - set(source.rglob("tests.rs")):
        parts = file.relative_to(source).with_suffix("").parts
        module = parts[:-1] if parts[-1] in ("lib", "mod") else parts
        code[module] = flattened(NOT_CODE.sub("", file.read_text()))
    uses = {
        module: [
            (name, path, pub) for pub, tree in USE.findall(text) for name, path in paths_in(tree)
        ]
        for module, text in code.items()
    }

    def definer(module, path):
        for at, word in enumerate(path):
            if word in ("crate", "super"):
                module = module[:-1] if word == "super" else ()
            elif (*module, word) in code:
                module = (*module, word)
            elif word != "self":
                # The module defines this name, unless it has it from elsewhere.
                named = [used for name, used, _ in uses[module] if name == word]
                origins = [used for used in named if used[0] != word and used != ("self", word)]
                return definer(module, origins[0] + path[at + 1 :]) if origins else module
        return module

    for module, text in code.items():
        body = USE.sub("", text)
        paths = [tuple(path.split("::")) for path in re.findall(r"\w+(?:::\w+)+", body)]
        # To pass a name on is not to use it.
        paths += [
            path for name, path, pub in uses[module] if not pub or name in re.split(r"\W", body)
        ]
        yield from ((module, other) for path in paths if (other := definer(module, path)) != module)


def circle_in(source):
    files, folders = graphlib.TopologicalSorter(), graphlib.TopologicalSorter()
    for user, used in sorted(set(imports_in(source))):
        files.add("::".join(user), "::".join(used))
        # Where their paths part, one file or folder uses its sibling.
        parting = [at + 1 for at, (a, b) in enumerate(zip(user, used, strict=False)) if a != b]
        if parting:
            folders.add("::".join(user[: parting[0]]), "::".join(used[: parting[0]]))
    try:
        files.prepare()
        folders.prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


@pytest.mark.parametrize("crate", ["core", "storage", "bindings"])
def test_no_modules_import_each_other(crate):
    source = TESTS.parent / "rust" / crate / "src"
    assert any(imports_in(source))
    assert not " uses ".join(circle_in(source))


@pytest.mark.parametrize(
    ("line", "circle"),
    [
        ("use crate::{b::{other::Other}, Thing as Renamed};", {"a", "b::inner"}),
        ("fn f() { super::super::a::g() }", {"a", "b::inner"}),
        ("mod nested { use super::super::super::a::*; }", {"a", "b::inner"}),
        ("use super::Parent;", {"b", "b::inner"}),
        ("use crate::c::Lowest;", {"b", "c"}),
        ("// crate::a::Thing\n#[cfg(test)]\nmod tests { use crate::Thing; }", set()),
    ],
)
def test_a_circle_is_found(tmp_path, line, circle):
    files = {
        "lib.rs": "mod a; mod b; mod c; pub use a::Thing;",
        "a.rs": "use crate::b::inner::Inner; pub struct Thing;",
        "b.rs": "pub mod inner; pub mod other; pub struct Parent(inner::Inner);",
        "b/inner.rs": f"pub struct Inner;\n{line}",
        "b/other.rs": "pub struct Other;",
        "c.rs": "use crate::b::other::Other; pub struct Lowest;",
    }
    (tmp_path / "b").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert set(circle_in(tmp_path)) == circle
