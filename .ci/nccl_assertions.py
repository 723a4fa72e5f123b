"""Turns the Rust binding of NCCL into C assertions, which compile only if nccl.h agrees with it.

Anything in the binding that this script does not understand is an error, so nothing goes unchecked.
"""

import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

C_NAMES = {
    "c_char": "char",
    "c_int": "int",
    "c_uint": "unsigned",
    "c_void": "void",
    "usize": "size_t",
}


def c_type(rust: str) -> str:
    """Aliases and structs keep their names, which then mean the header's own."""
    if pointer := re.fullmatch(r"\*(mut|const) (.+)", rust):
        return c_type(pointer[2]) + (" const *" if pointer[1] == "const" else " *")
    if array := re.fullmatch(r"\[(.+); (\d+)\]", rust):
        return f"__typeof__({c_type(array[1])}[{array[2]}])"
    return C_NAMES.get(rust, rust)


def typed_names(text: str) -> list[tuple[str, str]]:
    pairs = (item.strip().removeprefix("pub ").split(": ") for item in text.split(","))
    return [(pair[0], c_type(pair[1])) for pair in pairs if pair != [""]]


def check(condition: str, what: str) -> str:
    return f'_Static_assert({condition}, "{what}");'


def has_type(expression: str, expected: str) -> str:
    return f"__builtin_types_compatible_p(__typeof__({expression}), {expected})"


def alias(name: str, target: str) -> Iterator[str]:
    """C has an enum or a pointer to an opaque struct here, so only size and kind can be equal."""
    ours = c_type(target)
    kinds = f"__builtin_classify_type(({name})0) == __builtin_classify_type(({ours})0)"
    yield check(f"sizeof({name}) == sizeof({ours}) && {kinds}", f"{name} is a {target}")


def constant(name: str, value: str) -> Iterator[str]:
    number = "INT_MIN" if value == "c_int::MIN" else int(value, 0)
    yield check(f"{name} == {number}", f"{name} is {value}")


def struct(name: str, body: str) -> Iterator[str]:
    fields, ours = typed_names(body), f"struct rust_{name}"
    yield f"{ours} {{ {' '.join(f'{kind} {field};' for field, kind in fields)} }};"
    # A struct that tells NCCL its size may lack the fields that later versions have added.
    fits = "<=" if fields[0][0] == "size" else "=="
    yield check(f"sizeof({ours}) {fits} sizeof({name})", f"the size of {name}")
    yield check(f"_Alignof({ours}) == _Alignof({name})", f"the alignment of {name}")
    for field, kind in fields:
        offsets = f"offsetof({ours}, {field}) == offsetof({name}, {field})"
        yield check(
            f"{offsets} && {has_type(f'(({name} *)0)->{field}', kind)}",
            f"{name}.{field}",
        )


def function(name: str, arguments: str, result: str) -> Iterator[str]:
    kinds = ", ".join(kind for _, kind in typed_names(arguments)) or "void"
    yield check(has_type(name, f"{c_type(result)} ({kinds})"), f"the signature of {name}")


ITEMS: dict[str, Callable[..., Iterator[str]]] = {
    r"pub type (\w+) = ([^;]+);": alias,
    r"pub const (\w+): \w+ = ([^;]+);": constant,
    r"#\[repr\(C\)\]\s*pub struct (\w+) \{([^}]*)\}": struct,
    r"fn (\w+)\(([^)]*)\) -> ([^;]+);": function,
}

# Comments, imports, attributes without effect on layout, and the macro that loads the functions.
IGNORED = r"//[^\n]*|^use [^;]*;|#!?\[(allow|derive)\([^)]*\)\]|^macro_rules! .*?^\}|^functions! \{"


def main() -> None:
    source = re.sub(IGNORED, "", Path(sys.argv[1]).read_text(), flags=re.MULTILINE | re.DOTALL)
    print("#include <limits.h>\n#include <stddef.h>\n#include <nccl.h>")
    for pattern, assertions in ITEMS.items():
        for item in re.findall(pattern, source):
            print(*assertions(*item), sep="\n")
        source = re.sub(pattern, "", source)
    if source.split() != ["}"]:
        sys.exit(f"{sys.argv[1]} has something that cannot be checked: {' '.join(source.split())}")


if __name__ == "__main__":
    main()
