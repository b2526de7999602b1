import pkgutil
import re
import shutil
from pathlib import Path

import pytest

import dre_jax
from dre_jax.config.fields import DEFAULTS
from tests.helpers import TINY, python

STORED = Path(__file__).parent / "stored"
DOCS = Path(__file__).parents[1] / "docs"


def test_the_core_loads_nothing_heavy_and_touches_no_device():
    python("""
import sys
from dre_jax import dro_cross_entropy, dro_loss, dro_weights, topk_mask
heavy = {"flax", "orbax", "sklearn", "matplotlib", "tensorflow"} & set(sys.modules)
assert not heavy, heavy
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
""")


def test_the_functional_ensemble_loads_only_jax_and_optax():
    python("""
import sys, jax, optax
before = {name.partition(".")[0] for name in sys.modules}
from dre_jax import masked_ensemble
added = {name.partition(".")[0] for name in sys.modules} - before - sys.stdlib_module_names
assert added == {"dre_jax"}, added
""")


def test_predicting_loads_nothing_that_only_fits_or_trains():
    python(f"""
import sys, numpy, dre_jax
ensemble = dre_jax.load({str(STORED / "run_v1")!r}, engine="xla")
ensemble.predict(numpy.zeros((1, 8, 8, 3), numpy.uint8))
heavy = {{"optax", "orbax", "sklearn", "matplotlib", "scipy.optimize", "numba"}} & set(sys.modules)
assert not heavy, heavy
""")


def test_no_module_shares_a_name_with_a_public_function():
    for package in (dre_jax, dre_jax.metrics, dre_jax.calibration):
        modules = {module.name for module in pkgutil.iter_modules(package.__path__)}
        assert not modules & {name for name in package.__all__ if callable(getattr(package, name))}


def test_the_docs_list_the_public_interface():
    words = set(re.findall(r"\w+", (DOCS / "api.md").read_text(encoding="utf-8")))
    for package in (dre_jax, dre_jax.metrics, dre_jax.calibration, dre_jax.plots):
        assert set(package.__all__) <= words
    config = (DOCS / "config.md").read_text(encoding="utf-8")
    assert [name for name in DEFAULTS if f"`{name}`" not in config] == []


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in [*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")]:
        links = re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text(encoding="utf-8"))
        for name, anchor in links:
            target = page.parent / (name or page.name)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    for source in [*DOCS.parent.glob("dre_jax/**/*.py"), *DOCS.parent.glob("configs/**/*.py")]:
        cited = re.findall(r"docs/(\w+\.md)", source.read_text(encoding="utf-8"))
        broken += [f"{source.name}: {name}" for name in cited if not (DOCS / name).exists()]
    assert broken == []


def test_there_are_under_a_hundred_fields():
    assert len(DEFAULTS) < 100


@pytest.mark.slow
def test_the_library_works_without_the_kernels_and_the_apps(tmp_path):
    left_out = shutil.ignore_patterns("cpu", "apps")
    shutil.copytree(Path(dre_jax.__file__).parent, tmp_path / "dre_jax", ignore=left_out)
    shutil.copytree(DOCS.parent / "configs", tmp_path / "dre_jax/presets", dirs_exist_ok=True)
    printed = python(
        f"""
import numpy, dre_jax, sklearn.datasets
dre_jax.fit({TINY}, "run")
digits = sklearn.datasets.load_digits()
found = dre_jax.load("run").predict(numpy.uint8(digits.images * 255 / 16))
print(dre_jax.__file__, numpy.mean(found.label == digits.target.astype(str)))
""",
        cwd=tmp_path,
    )
    place, accuracy = printed.splitlines()[-1].rsplit(maxsplit=1)
    assert Path(place).is_relative_to(tmp_path)
    assert float(accuracy) > 0.4


@pytest.mark.slow
def test_the_page_on_the_core_runs_from_top_to_bottom(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = (DOCS / "core.md").read_text(encoding="utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert (names["probs"].argmax(axis=-1) == names["y_test"]).mean() > 0.9
    assert names["in_set"][range(len(names["y_test"])), names["y_test"]].mean() > 0.85
    assert 0.83 < names["covered"] < 0.97
    assert names["coupled_info"].figures["spread"].min() > 0
    assert names["deep_info"].loss.max() < 0.5
