"""The Ray back end: the only folder that imports Ray, and it holds no mathematics."""
