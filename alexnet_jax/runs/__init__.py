"""From a config or a call of `fit` to a finished run: settling it, launching it, and studies of many."""
