"""The Python function of each command, one to a module. The package `uqbench` exports them."""
