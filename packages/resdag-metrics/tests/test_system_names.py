import pytest
import torch

from resdag import metrics


def test_system_names_ignore_case():
    assert metrics.largest_lyapunov("LORENZ") == 0.9056
    assert metrics.largest_lyapunov("Mackey_Glass", tau=23) == 0.0097
    truth = torch.sin(torch.arange(100) / 20)
    valid_time = metrics.valid_prediction_time(truth, truth, units="lyapunov", dataset="Rossler")
    assert valid_time == pytest.approx(100 * 0.05 * 0.0714)
