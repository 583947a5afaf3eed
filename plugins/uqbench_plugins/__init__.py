"""The plugins that ship with uqbench. Each uses only the public API."""
