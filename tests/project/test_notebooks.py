"""Runs every notebook in a Jupyter kernel, on a tiny model and with no network."""

import os
import re
from pathlib import Path

import pytest

from chat_model import save_chat_model

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
AsyncKernelManager = pytest.importorskip("jupyter_client").AsyncKernelManager
run_sync = pytest.importorskip("jupyter_core.utils").run_sync

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
# What a reader must get to see, besides the absence of errors.
SHOWN = {
    "1_quick_start": [r"<caption>8 of 8 rows", r"patched [\d.]+ s: [\d.]+x", r"step 4: \d+% of the answers"],
    "2_swap_into_trl": ["grpokern: patched GRPOTrainer", r"[\d.]+ s a step", "image/png", r"<caption>4 of 4 rows"],
    "3_where_the_time_goes": [
        r"update +[\d,.]+ +\d+%",
        r"gate_up.* +[\d,.]+ +\d+%",
        "image/png",
        r"A step moves (?!0\.0 )[\d.]+ MB, against a minimum of (?!0\.0 )[\d.]+ MB",
        r" 2 rows: [\d.]+ ms a step, [1-9][\d,]* tokens a second; gate_up is bound by (memory|arithmetic|latency)",
        r"16 rows: [\d.]+ ms a step, [1-9][\d,]* tokens a second",
    ],
    "4_environments": [
        r"user: 'What is \d+ \+ \d\?'\nassistant: ",
        r"step 10: reward [\d.]+ in [\d.]+ turns",
        "image/png",
        r"user: 'No, \d+\. Add \d to that\.'",
        r"\d+ of \d+ tokens are trained, in 3 turns",
    ],
}

every_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def kernel(model_folder):
    """One for all the notebooks, since imports take most of their time."""
    manager = AsyncKernelManager()
    env = os.environ | {"GRPOKERN_NOTEBOOK_MODEL": model_folder, "HF_HUB_OFFLINE": "1"}
    run_sync(manager.start_kernel)(env=env)
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


@every_notebook
def test_it_is_stored_clean_and_its_links_hold(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    for cell in notebook.cells:
        assert not cell.get("outputs") and cell.get("execution_count") is None
        if cell.cell_type == "markdown":
            for link in re.findall(r"\]\((?!https:)([^)#]+)", cell.source):
                assert (path.parent / link).exists(), link


@every_notebook
def test_it_runs(path, kernel, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    if "trl import" in path.read_text():
        pytest.importorskip("trl")
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"%reset -f\n%cd -q {tmp_path}"))
    client = nbclient.NotebookClient(notebook, km=kernel)
    client.execute()
    client.kc.stop_channels()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    # `%run` prints a command's traceback or exit status, and lets the cell pass.
    assert not [output for output in outputs if output.output_type == "error"]
    shown = "\n".join(output.get("text") or str(output) for output in outputs)
    for pattern in SHOWN[path.stem]:
        assert re.search(pattern, shown), pattern
