"""Every kind of table, and its forms as terminal text, CSV, Markdown and LaTeX."""
