"""Every kind of figure, as PNG and PDF."""
