"""Reads the names that the manual shows. As a script, it writes surface.json and plugin_results.json.

The script is run against commit ae4778e, the release, and never against later code. Copy tests/released/
into a checkout of that commit, and run `python -m tests.released.surface`.
"""

import inspect
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path
from pkgutil import resolve_name

from tests.released import plugin, scenes

MODULES = ["batch", "batch.ray_data", "cache", "encodings", "errors", "generation.events"]
MODULES += ["generation.parsers", "grounding", "image_processors", "interop.vllm", "models"]
COMMANDS = ["generate", "inspect", "batch", "preprocess", "serve"]
COMMANDS += ["cache serve", "cache stats", "cache clear", "cache keygen"]
# The classes that the manual builds by calling them. The others are results, or are only derived from.
BUILT = {"MultiModalProcessor", "Engine", "GenerationConfig", "Collator", "Limits", "MediaPolicy", "Shards"}
BUILT |= {"MemoryCache", "CacheClient", "Handoff", "ItemPlan", "ViewPlan", "Run"}
# The manual has these words too, but for other things.
HOMONYMS = {
    "image_processors.grids",
    "image_processors.number",
    "Clip.times",
    "Clip.whole",
    "Encoding.to_transformers",
}
HOMONYMS |= {"PatchLayout.dtype", "PatchLayout.shape", "ModelAdapter.token_extras"}


def members(cls):
    """The attributes of a class, and those that it declares for its instances."""
    return {*dir(cls), *(name for base in cls.__mro__ for name in inspect.get_annotations(base))}


def parameters(function):
    return [each for each in inspect.signature(function).parameters.values() if each.name != "self"]


def flags(command):
    plain = {**os.environ, "TERMINAL_WIDTH": "500", "COLUMNS": "500"}
    text = subprocess.check_output([*scenes.COMMAND, *command.split(), "--help"], env=plain, encoding="utf-8")
    text = re.sub(r"\x1b\[[\d;]*m", "", text)
    # A flag's own line starts with its names, in a box or plain. Its description may name other flags.
    starts = re.findall(r"^(?:│[ *]{1,5}|  )((?:--?[a-zA-Z][\w-]*[ ,/]+)+)", text, re.MULTILINE)
    return set(re.findall(r"[\w-]+", " ".join(starts)))


def manual_pages():
    """For each page that is written for users, the words in its code spans and code blocks."""
    paths = [Path("README.md"), *Path("docs").rglob("*.md")]
    texts = [path.read_text("utf-8") for path in paths if path.stem not in ("architecture", "benchmarks")]
    code = [" ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL)) for text in texts]
    return [set(re.findall(r"--[\w-]+|\w+", each)) for each in code]


def read_call(function, shown):
    """How many arguments a call needs, and the optional ones that `shown` holds."""
    named = [
        each for each in parameters(function) if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    positional = [each for each in named if each.kind != each.KEYWORD_ONLY]
    required = sum(each.default is each.empty for each in positional)
    return {
        "required": required,
        "positions": {
            each.name: i for i, each in enumerate(positional) if i >= required and each.name in shown
        },
        "keywords": [each.name for each in named if each not in positional and each.name in shown],
    }


def documented(owner, names, shown):
    return sorted(name for name in shown.intersection(names) if f"{owner}.{name}" not in HOMONYMS)


def read_surface():
    pages = manual_pages()
    shown = set().union(*pages)
    exports, paths = {}, {}
    for module in map(resolve_name, ["mmproc", *(f"mmproc.{name}" for name in MODULES)]):
        defined = [k for k, v in vars(module).items() if getattr(v, "__module__", None) == module.__name__]
        short_name = module.__name__.removeprefix("mmproc.")
        exports[module.__name__] = documented(short_name, getattr(module, "__all__", defined), shown)
        for name in exports[module.__name__]:
            paths.setdefault(getattr(module, name), f"{module.__name__}:{name}")

    known = paths | {cls: f"builtins:{cls.__name__}" for cls in (Exception, ValueError, ImportError, Warning)}
    bases, class_members, calls = {}, {}, {}
    for value, path in paths.items():
        name = path.partition(":")[2]
        nearby = set().union(
            *(page for page in pages if name in page)
        )  # elsewhere a word means another thing
        if inspect.isfunction(value) or name in BUILT:
            calls[path] = read_call(value, nearby)
        if name.endswith("Registry"):
            calls[f"{path}.register"] = read_call(value.register, nearby)
        elif inspect.isclass(value):
            bases[path] = [known[base] for base in value.__mro__[1:] if base in known]
            others = [base for base in value.__mro__[1:] if base in known or base.__module__ == "builtins"]
            own = members(value).difference(*map(members, others))
            class_members[path] = documented(name, own, {*nearby, "__call__"})
            for member in class_members[path]:
                if inspect.isroutine(method := getattr(value, member, None)):
                    calls[f"{path}.{member}"] = read_call(method, nearby)
    return {
        "exports": {module: names for module, names in exports.items() if names},
        "bases": {path: names for path, names in bases.items() if names},
        "members": {path: names for path, names in class_members.items() if names},
        "calls": calls,
        "flags": {command: sorted(flags(command) & shown) for command in COMMANDS},
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as copy, scenes.fixed_decoder_versions():
        written = {"plugin_results.json": plugin.results(scenes.unpack(Path(copy)))}
    for name, value in (written | {"surface.json": read_surface()}).items():
        (scenes.FIXTURES / name).write_text(json.dumps(value, indent=1) + "\n")
