"""Laws as pytest tests: the plugin, `parametrize_with_laws` and written tests."""
