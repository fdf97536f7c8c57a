"""Settings, presets and spaces. Imports neither torch nor Ray, so mistakes are reported at once."""
