"""Where a run's files go, be it a folder or a bucket, and who may write there."""
