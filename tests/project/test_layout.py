"""The package's shape. import-linter holds the order of its folders."""

import ast
import re
from pathlib import Path

from grpokern._models.families import FAMILIES

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python/grpokern"
SOURCES = sorted(PACKAGE.rglob("*.py"))


def test_no_folder_has_more_than_16_modules():
    assert max(len(list(path.parent.glob("*.py"))) for path in SOURCES) <= 16


def test_only_models_knows_a_family_or_its_modules():
    names = re.compile("|".join([*FAMILIES, r"\b[qkvo]_proj", "self_attn", "embed_tokens"]), re.IGNORECASE)
    native = [path for folder in ("csrc", "kernels") for path in (ROOT / folder).rglob("*.*")]
    outside = [path for path in SOURCES + native if "_models" not in path.parts]
    texts = {path: path.read_text() for path in outside}
    assert len(texts) > 150 and not {path.name: found[0] for path in texts if (found := names.search(texts[path]))}


def test_only_libraries_touches_the_private_attributes_of_other_libraries():
    ours, used = {"_replace", "_asdict", "_fields", "_make"}, {}
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())) if "_libraries" not in path.parts else ():
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                ours.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                ours.add(node.id)
            elif isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
                if isinstance(node.value, ast.Name) and node.value.id == "self":
                    ours.add(node.attr)
                used[node.attr] = path.name
    assert used and not {name: file for name, file in used.items() if name not in ours}
