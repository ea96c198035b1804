"""The example plugin's cell gets fused gradients, although it defines none."""

import runpy
from pathlib import Path

import torch

import resdag as rd


def test_plugin_gradients_match_finite_differences_and_torch():
    plugin = runpy.run_path(str(Path(__file__).parent / "example-plugin/adapting_reservoir.py"))
    model = rd.models.classic_esn(5, 2, cell=plugin["AdaptingCell"], seed=0, dtype=torch.float64)
    series = torch.linspace(-1, 1, 16, dtype=torch.float64).view(2, 4, 2).requires_grad_()
    sources = [series, *model.requires_grad_().parameters()]

    def run_forecast(*_):
        return model.forecast(series, horizon=4, no_grad=False)

    assert model.explain(no_grad=False).startswith("fused")
    assert torch.autograd.gradcheck(run_forecast, sources, fast_mode=True)
    with rd.engine.torch_only():
        expected = torch.autograd.grad(run_forecast().sum(), sources)
    gradients = torch.autograd.grad(run_forecast().sum(), sources)
    torch.testing.assert_close(gradients, expected, atol=1e-10, rtol=1e-10)
