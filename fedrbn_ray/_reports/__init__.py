"""The run folder, tables and progress. Imports neither torch nor Ray."""
