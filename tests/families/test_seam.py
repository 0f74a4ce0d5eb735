"""All that is known of a family lies in mmproc/families/, and a plug-in may take its place."""

import ast
import re
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

import mmproc
from mmproc.encodings import Encoding
from mmproc.families.table import FAMILIES, OTHER_TYPES
from mmproc.registry import ENCODINGS, Registry

PACKAGE = Path(mmproc.__file__).parent
NAMES = (*FAMILIES, *OTHER_TYPES, *(family.folder for family in FAMILIES.values()))
ORDINARY_WORDS = {"multi"}  # of multi_modality
# Such as "qwen", which stands for qwen2_vl and for Qwen2VLProcessor.
STEMS = {re.match("[A-Z]?[a-z]*", name)[0].lower() for name in NAMES} - ORDINARY_WORDS
A_FAMILY = re.compile(rf"(?<![a-z])({'|'.join(STEMS)})(?=vl|ocr|processor|[^a-z]|$)")


def families_named(source):
    """In names and strings. Comments, docstrings and help texts may give a family as an example."""
    nodes = list(ast.walk(ast.parse(source)))
    prose = [
        node.value for node in nodes if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    ]
    prose += [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "help"]
    exempt = {id(part) for node in prose for part in ast.walk(node)}
    texts = [
        value
        for node in nodes
        if id(node) not in exempt
        for _, value in ast.iter_fields(node)
        if isinstance(value, str)
    ]
    spellings = [spelling for text in texts for spelling in (text, re.sub("(?<=[a-z])(?=[A-Z])", " ", text))]
    return {name for text in spellings for name in A_FAMILY.findall(text.lower())}


def test_shared_code_names_no_family():
    shared = [path for path in PACKAGE.rglob("*.py") if not path.is_relative_to(PACKAGE / "families")]
    found = {str(path.relative_to(PACKAGE)): families_named(path.read_text()) for path in shared}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ('if kind == "qwen2_vl": pass', {"qwen"}),
        ('NAMES = {"SmolVLMProcessor", f"{x} Gemma3"}', {"smolvlm", "gemma"}),
        ("def _is_llava(record): pass", {"llava"}),
        ("class FastPixtralWriter: pass", {"pixtral"}),
        ('"""As in Qwen."""\nflag(help="such as Qwen")  # and Gemma', set()),
    ],
)
def test_a_name_is_found_however_it_is_written(source, names):
    assert families_named(source) == names


def test_a_family_that_vllm_is_handed_has_fields_for_it():
    for name, family in FAMILIES.items():
        if family.vllm:
            assert ENCODINGS.built_in(name).vllm_fields.__func__ is not Encoding.vllm_fields.__func__, name


def test_packages_are_not_parsed_unless_one_has_a_plug_in(tmp_path, monkeypatch):
    (info := tmp_path / "other-1.dist-info").mkdir()
    (info / "entry_points.txt").write_text("[console_scripts]\nmmproc = mmproc.cli:main\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path), str(tmp_path / "absent")])
    monkeypatch.setattr(sys, "meta_path", [])
    monkeypatch.delattr(metadata, "entry_points")
    assert not Registry("encoding", "tokens", "mmproc.encodings").is_installed("acme_vl")


def test_a_plug_in_in_a_zip_file_is_found(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "acme.zip", "w") as archive:
        archive.writestr("acme-1.dist-info/METADATA", "Name: acme\nVersion: 1\n")
        archive.writestr(
            "acme-1.dist-info/entry_points.txt", "[mmproc.encodings]\nacme_vl = fractions:Fraction\n"
        )
    monkeypatch.syspath_prepend(tmp_path / "acme.zip")
    assert Registry("encoding", "tokens", "mmproc.encodings").get("acme_vl").__name__ == "Fraction"
