"""The Ray runtime: the only folder that imports Ray, and it holds no mathematics."""
