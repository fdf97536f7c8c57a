"""Speed and memory measurements. docs/performance.md has their method and their results."""
