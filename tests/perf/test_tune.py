"""`grpokern tune`: the search, the stored table, and rollouts that use it."""

import json
from pathlib import Path

import pytest

import _grpokern
import grpokern
from grpokern._cli import main
from grpokern._models.decoder import describe
from grpokern._models.reader import read_weights
from grpokern._perf import tune
from grpokern._perf.search import search
from grpokern._rollout import core, tuned
from grpokern._rollout.tuned import Shape, Tiling
from models import assert_follows, tiny_model

A, B = Shape(0, 16, 64, 64), Shape(1, 16, 64, 128)
TILINGS = [Tiling(2, 16, columns, 1, stages) for columns in (16, 32, 64) for stages in (4, 8)]
TABLE = {A: TILINGS[1], B: TILINGS[2]}


def test_the_search_finds_each_products_best_tile_and_ring():
    def measure(table):
        return 100 + abs(table[A].columns - 32) + table[A].stages - table[B].columns / 8 - table[B].stages

    assert search({A: TILINGS, B: TILINGS}, measure, lambda *_: True) == {A: TILINGS[2], B: TILINGS[5]}


def test_a_wrong_candidate_is_never_timed():
    def measure(table):
        assert table[A].columns != 64
        return 1 / table[A].columns

    assert search({A: TILINGS}, measure, lambda _, tiling: tiling.columns != 64)[A].columns == 32


def test_the_default_stays_unless_it_is_clearly_beaten():
    assert search({A: TILINGS}, lambda table: 1 - 1e-5 * table[A].columns, lambda *_: True) == {A: TILINGS[0]}


def test_a_table_comes_back_as_it_was_saved(tmp_path):
    path = tmp_path / "new" / "tuned.json"
    assert tuned.load(path) == {}
    for table in TABLE, {A: TILINGS[5]}:
        tuned.save(path, table)
        assert tuned.load(path) == table
    assert list(path.parent.iterdir()) == [path]


def test_a_released_table_opens_whole():
    """Commit f7cf29c saved it, and it is never made again."""
    table = tuned.load(Path(__file__).parents[1] / "support" / "format1_tuning.json")
    assert tuned.as_array(table).tolist() == [
        [0, 64, 896, 1152, 2, 64, 64, 4, 4],
        [1, 16, 896, 4864, 1, 16, 48, 0, 0],
        [2, 256, 896, 151936, 0, 0, 0, 0, 0],
    ]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[:-20], "damaged"),
        (lambda _: "", "damaged"),
        (lambda _: "[]", "damaged"),
        (lambda _: "{}", "damaged"),
        (lambda text: text.replace("[2, 16, 32", "[2, 16, 48"), "checksum"),
        (lambda text: json.dumps(json.loads(text) | {"edition": _grpokern.TILING_EDITION + 1}), "other kernels"),
    ],
)
def test_a_stale_or_damaged_table_is_ignored_with_a_warning(tmp_path, spoil, cause):
    path = tmp_path / "tuned.json"
    tuned.save(path, TABLE)
    path.write_text(spoil(path.read_text()))
    with pytest.warns(UserWarning, match=f"{cause}.*grpokern tune"):
        assert tuned.load(path) == {}


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--device", "cpu"], "nothing to tune"), (["--rows", "0"], "--rows"), (["--device", "cuda:99"], "needs the GPU")],
)
def test_bad_flags(capsys, flags, message):
    assert main(["tune", "--model", "unread", *flags]) == 1
    assert message in capsys.readouterr().err


def test_the_reference_check_tells_right_from_wrong(backend):
    weights = read_weights(describe(tiny_model("qwen2", backend)), None)
    product = tune.Product("gate_up", weights.layers[0].mlp.inputs, tune.SWIGLU, 16)
    assert product.is_right(Tiling(0, 0, 0, 0, 0))
    product.expected[3, 5] += product.expected.std()
    with pytest.warns(UserWarning, match="wrong result"):
        assert not product.is_right(Tiling(0, 0, 0, 0, 0))
    assert tune.step_ms(weights, {}, 16) > 0


def kernels_of(model, rows):
    """Those of gate_up in a decode step."""
    events = []
    token = core.observer.set(lambda op, kernel, *_: events.append(op or kernel))
    out = grpokern.generate(model, [[5, 6, 7]], n=rows, max_new_tokens=12, eos_token_id=[])
    core.observer.reset(token)
    assert_follows(model, out)
    return set(events[events.index("gate_up") + 1 : events.index("down")])


def test_rollouts_use_what_tune_stored(gpu, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model = tiny_model("qwen2", gpu, vocab_size=300)
    model.config.save_pretrained(tmp_path)
    assert main(["tune", "--model", str(tmp_path), "--rows", "20", "--dtype", str(gpu.dtype)[6:]]) == 0
    path = tuned.path_for(model.device)
    assert path.is_relative_to(tmp_path) and str(path) in capsys.readouterr().out
    table = tuned.load(path)
    assert {shape.rows for shape in table} == {16, 32}
    kernels_of(model, 20)

    tuned.save(path, dict.fromkeys(table, Tiling(0, 0, 0, 0, 0)))
    assert kernels_of(model, 20) == {"cublas", "swiglu"}
    monkeypatch.setenv("GRPOKERN_TUNED", "0")
    untuned = kernels_of(model, 20)
    assert untuned & {"linear_fused", "linear_small"}

    monkeypatch.delenv("GRPOKERN_TUNED")
    tuned.save(path, dict.fromkeys(table, Tiling(2, 9999, -1, 77, 0)))  # it can't run, so the default does
    assert kernels_of(model, 20) == untuned
