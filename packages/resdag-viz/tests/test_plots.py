import io

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure

import resdag as rd
from resdag import viz

matplotlib.use("agg")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
TRUTH = np.sin(np.arange(200)[:, None] / [5, 7, 9])
PRED = TRUTH + 0.1
COMPARISON_PLOTS = [viz.plot_forecast, viz.plot_attractors, viz.plot_field]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def render_figure(ax):
    ax.figure.savefig(io.BytesIO(), format="png", dpi=30)


@pytest.mark.parametrize("plot", [*COMPARISON_PLOTS, viz.plot_reservoir])
def test_plots_draw_on_and_return_the_given_axes(plot):
    ax, other_ax = Figure().subplots(2)
    data = (PRED, TRUTH) if plot in COMPARISON_PLOTS else (np.eye(3),)
    assert plot(*data, ax=ax) is ax
    assert (bool(ax.child_axes), other_ax.has_data(), pyplot.get_fignums()) == (True, False, [])
    render_figure(ax)


def test_forecast_plot_shows_lyapunov_axis_valid_time_and_interval():
    options = {"dt": 0.1, "lambda_max": 0.5, "valid_steps": 60, "band": (PRED - 0.5, PRED + 0.5)}
    ax = viz.plot_forecast(PRED, TRUTH, channels=[2, 0], labels=["$ $", "x"], **options)
    assert (ax.get_xlabel(), ax.get_xlim()) == ("Lyapunov times", (0, 10))
    for panel, channel in zip(ax.child_axes, [2, 0], strict=True):
        truth, forecast, marker = panel.lines
        np.testing.assert_allclose(
            truth.get_xydata().T, [np.arange(1, 201) / 20, TRUTH[:, channel]]
        )
        np.testing.assert_allclose(forecast.get_ydata(), PRED[:, channel])
        assert (marker.get_xdata()[0], marker.get_label()) == (3, "valid for 3 Lyapunov times")
        interval_values = panel.collections[0].get_paths()[0].vertices[:, 1]
        assert interval_values.max() == pytest.approx(PRED[:, channel].max() + 0.5)
        assert panel.get_xlim() == (0, 10)
    render_figure(ax)


def test_single_channel_with_history_uses_no_child_axes():
    batch = torch.tensor(TRUTH.T[..., None], requires_grad=True)
    ax = viz.plot_forecast(batch[:, 50:], batch[:, 50:99], history=batch[:, :50], member=1)
    np.testing.assert_allclose(ax.lines[0].get_xydata().T, [np.arange(-49, 50), TRUTH[:99, 1]])
    assert (ax.get_xlabel(), ax.get_xlim()) == ("steps", (-49, 150))


@pytest.mark.parametrize("plot", COMPARISON_PLOTS)
def test_diverged_forecast_keeps_axis_limits_bounded(plot):
    with np.errstate(over="ignore"):
        pred = PRED * 100.0 ** np.arange(200)[:, None]
    ax = plot(pred, TRUTH)
    assert all(np.ptp(panel.get_ylim()) < 7 for panel in ax.child_axes)
    render_figure(ax)


def test_attractor_panels_have_equal_limits_and_delay_embed_one_channel():
    left, right = viz.plot_attractors(PRED, TRUTH).child_axes
    np.testing.assert_allclose(left.lines[0].get_xydata(), TRUTH[:, [0, 2]])
    np.testing.assert_allclose(right.lines[0].get_xydata(), PRED[:, [0, 2]])
    assert left.axis() == right.axis()
    line = viz.plot_attractors(PRED[:, 0], TRUTH[:, 0], delay=4).child_axes[0].lines[0]
    np.testing.assert_allclose(line.get_data(), [TRUTH[:-4, 0], TRUTH[4:, 0]])
    henon = rd.datasets.henon(500, seed=0)
    assert viz.plot_attractors(henon, henon).child_axes[0].lines[0].get_linestyle() == "None"


def test_field_shows_truth_forecast_and_error_on_equally_wide_scales():
    images = [panel.images[0] for panel in viz.plot_field(PRED[:90], TRUTH, dt=2).child_axes]
    for image, expected in zip(images, [TRUTH, PRED, PRED - TRUTH], strict=True):
        np.testing.assert_allclose(image.get_array().T, expected[:90])
        assert np.ptp(image.get_clim()) == pytest.approx(np.ptp(images[0].get_clim()))
        assert list(image.get_extent()[:2]) == [1, 181]


def test_reservoir_shows_weights_and_eigenvalues():
    cycle = -0.5 * np.roll(np.eye(8), 1, 0)
    x, layer = rd.reservoir_input(1), rd.ESNLayer(8, 1, topology=cycle, spectral_radius=None)
    left, right = viz.plot_reservoir(rd.ESNModel(x, layer(x))).child_axes
    np.testing.assert_allclose(left.images[0].get_array(), cycle)
    np.testing.assert_allclose((right.collections[0].get_offsets().data @ [1, 1j]) ** 8, 0.5**8)
    assert right.get_title() == "spectral radius 0.5"
    image = viz.plot_reservoir(torch.eye(600).to_sparse()).child_axes[0].images[0]
    np.testing.assert_array_equal(image.get_array(), np.eye(200))


@pytest.mark.parametrize(
    ("plot", "options", "message"),
    [
        *[
            (plot, {"pred": PRED[:, :2]}, "2 features, but truth has 3")
            for plot in COMPARISON_PLOTS
        ],
        (viz.plot_field, {"pred": []}, "not empty"),
        (viz.plot_forecast, {"lambda_max": 1}, "dt must be positive"),
        (viz.plot_forecast, {"channels": [3]}, "0 to 2"),
        (viz.plot_forecast, {"labels": "xy"}, "3 labels"),
        (viz.plot_forecast, {"band": (PRED, PRED[:5])}, "lower, upper"),
        (viz.plot_forecast, {"history": TRUTH[:, 0]}, "history has 1"),
        (viz.plot_attractors, {"channels": [0, 1, 2]}, "two channels"),
        (viz.plot_attractors, {"channels": [0], "delay": 200}, "1 to 199"),
    ],
)
def test_invalid_input_raises_before_a_figure_is_created(plot, options, message):
    with pytest.raises(ValueError, match=message):
        plot(**{"pred": PRED, "truth": TRUTH} | options)
    assert not pyplot.get_fignums()


def test_plot_reservoir_rejects_invalid_sources():
    with pytest.raises(ValueError, match="found 2"):
        viz.plot_reservoir(rd.ReservoirFeatureExtractor([4, 4], 1))
    with pytest.raises(ValueError, match="square"):
        viz.plot_reservoir(np.ones((2, 3)))
    with pytest.raises(ValueError, match="at most 5000"):
        viz.plot_reservoir(torch.zeros(()).expand(10**5, 10**5))


def test_dated_series_are_drawn_at_their_dates():
    pd = pytest.importorskip("pandas")
    series = pd.Series(np.arange(30.0), pd.date_range("2020-01-01", periods=30, freq="D"))
    truth = series[20:].drop(series.index[24])
    ax = viz.plot_forecast(
        series[20:] + 1, truth, history=series[:20], labels="load", valid_steps=3
    )
    observed, forecast, marker = ax.lines
    assert list(observed.get_xdata()) == list(series.index.drop(series.index[24]))
    assert list(forecast.get_xdata()) == list(series.index[20:])
    assert marker.get_xdata()[0] == series.index[22]
    assert ax.get_ylabel() == "load"


def test_tables_are_sorted_by_date_and_matched_by_column_name():
    pl = pytest.importorskip("polars")
    days = np.arange("2020-01-01", "2020-01-31", dtype="M8[D]")
    table = pl.DataFrame({"day": days, "a": np.arange(30.0), "b": -np.arange(30.0)})
    other = table["b", "a", "day"].reverse()
    ax = viz.plot_forecast(other[:10], table[20:], history=other[10:], channels=[0])
    for line, start in zip(ax.lines, (0, 20), strict=True):
        np.testing.assert_array_equal(line.get_xdata(), days[start:])
        np.testing.assert_array_equal(line.get_ydata(), np.arange(start, 30))
    with pytest.raises(ValueError, match="starts at 2020-01-21 and truth starts at 2020-01-01"):
        viz.plot_field(table[20:], table)
