"""The run folder: its one reader and one writer, checkpoints, storage and migrations."""
