"""The built-in metrics, which `uqbench.config.metrics` declares.

A metric takes scored rows and group weights `[groups, resamples]`. It returns its value in each resample, which is NaN
where it is undefined; or None if it does not apply.
"""
