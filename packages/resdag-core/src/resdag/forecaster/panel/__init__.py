"""One model for many series: a Theta baseline, a shared reservoir and a pooled readout."""
