"""A small nonlinear state-space model that is trained through its Kalman filter."""
