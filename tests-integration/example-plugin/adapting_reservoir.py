"""A reservoir whose units tire, as a resdag plugin."""

import torch

from resdag.layers import NetworkCell
from resdag.plugins import hookimpl


class AdaptingCell(NetworkCell):
    """Each unit is held back by a running mean of its own activity, at a pace of its own."""

    variables = 2  # activity and fatigue

    def __init__(self, reservoir_size, feedback_size, input_size=None, *, strength=0.5, **options):
        super().__init__(reservoir_size, feedback_size, input_size, **options)
        self.strength = strength

    def draw_weights(self, weights):
        self.pace = weights.uniform(self.reservoir_size, 0.01, 0.3)

    def forward(self, drive, state):
        activity, fatigue = state.chunk(2, -1)
        activity = self.respond(drive - self.strength * fatigue, activity)
        return activity, torch.cat([activity, fatigue.lerp(activity, self.pace)], -1)


@hookimpl
def resdag_cells():
    return {"adapting": AdaptingCell}
