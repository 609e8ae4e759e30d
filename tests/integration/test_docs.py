import re
import runpy

import pytest

from tests.helpers.environment import ROOT, import_optional

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
OPTIONAL_PACKAGES = {"torch", "torchvision", "transformers", "onnxruntime", "cv2", "dask", "triton"}
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch):
    """The examples of `page` run in order, as one script."""
    monkeypatch.chdir(tmp_path)
    code = "\n".join(EXAMPLE.findall(page.read_text()))
    for package in OPTIONAL_PACKAGES & set(re.findall(r"import (\w+)", code)):
        import_optional(package)
    exec(compile(code, page.name, "exec"), {"__name__": __name__})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_api_reference_is_up_to_date():
    """The generator raises for a public name without a docstring."""
    for package in ("torchvision", "onnxruntime", "dask"):
        import_optional(package)
    generate_reference = runpy.run_path(ROOT / "docs" / "generate_api.py")["generate_reference"]
    assert (ROOT / "docs" / "api.md").read_text() == generate_reference(), "run `make docs`"
