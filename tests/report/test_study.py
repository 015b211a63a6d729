import numpy as np
import pytest

from alexnet_jax.report.curves import MOST_POINTS, series
from alexnet_jax.report.study import plot_study, study_figure
from tests.report.folders import write_log


def test_lines_are_means_and_shading_is_the_range(tmp_path):
    seeds = [write_log(tmp_path / "0", [4, 2, 1], [0.2, 0.6]), write_log(tmp_path / "1", [2, 1], [0.4, 0.8])]
    loss, top1 = study_figure("", "", {"arm": seeds}).axes
    np.testing.assert_allclose(loss.lines[0].get_xydata(), [[1, 3], [2, 1.5]])  # as far as both seeds got
    np.testing.assert_allclose(top1.lines[0].get_xydata(), [[1, 0.3], [2, 0.7]])
    corners = {tuple(point) for point in loss.collections[0].get_paths()[0].vertices}
    assert corners == {(1, 2), (1, 4), (2, 1), (2, 2)}


@pytest.mark.filterwarnings("error:Glyph")
def test_any_name_is_drawn_as_text(tmp_path):
    arms = {name: [write_log(tmp_path / "run", [2, 1])] for name in ("$x^$", "_猫\udcff")}
    plot_study(tmp_path / "study.png", "$x^$", "costs $1^ or $2^", arms)
    assert (tmp_path / "study.png").read_bytes().startswith(b"\x89PNG")
    legend = study_figure("", "", arms).axes[1].get_legend()
    assert [text.get_text() for text in legend.texts] == [r"\$x^\$ (1 seed)", r"_\u732b\udcff (1 seed)"]


def test_a_long_log_is_averaged():
    log = [{"step": step, "loss": step % 2} for step in range(10 * MOST_POINTS)]
    steps, losses = series(log, "loss", "step")
    np.testing.assert_array_equal(steps, 4.5 + 10 * np.arange(MOST_POINTS))
    assert (losses == 0.5).all()
