"""Draws the figure of docs/fields.md into docs/figures/, or into the directory in the first argument."""

import sys
from pathlib import Path

import torch
from PIL import Image

from resdag import ESNTrainer, datasets, metrics, models, viz


def main(output_directory):
    x = datasets.kuramoto_sivashinsky(5000, length=100, n_points=256, seed=2, dtype=torch.float64)
    history, future = x[:, :4000], x[:, 4000:4700]
    options = {"share_weights": True, "alpha": 1e-7, "seed": 0, "dtype": torch.float64}
    model = models.parallel_esn(2000, 256, 8, 8, **options)
    ESNTrainer(model, noise=1e-4, seed=0).fit(
        history[:, :100], history[:, 100:-1], history[:, 101:]
    )
    forecast = model.forecast(history[:, -100:], horizon=700)
    valid_steps = metrics.valid_prediction_time(forecast, future)
    ax = viz.plot_field(forecast, future, dt=0.25, lambda_max=0.092, valid_steps=valid_steps)
    output_directory.mkdir(parents=True, exist_ok=True)
    ax.figure.savefig(path := output_directory / "parallel_field.png", dpi=70)
    Image.open(path).convert("RGB").quantize(128).save(path)  # reduces the file size to a third


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "figures")
