"""Model-independent data handling: arrays, tables, time indexes, gaps and backtest origins."""
