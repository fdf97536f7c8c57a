site_name: fedrbn-ray
site_description: Experiments in federated adversarial robustness, on Ray
strict: true
use_directory_urls: false # So that site/index.html opens without a server.
hooks: [tools/source_pages.py]
exclude_docs: __pycache__/

theme:
  name: material
  font: false # Its fonts would come from the network.
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that GitHub makes, so that one link serves the site and the repository.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Results: results.md
  - How to:
      - Choose settings: settings.md
      - Run a sweep: sweeps.md
      - Write a method: extending.md
      - Use your data: data.md
      - Use your model: models.md
      - Run stronger attacks: evaluating.md
      - Add malicious users: poisoning.md
      - Make tables and figures: reports.md
      - Work in Python: python.md
      - Resume, and use a cluster: clusters.md
      - Run published protocols: paper.md
      - Install, and know the limits: limits.md
      - Contribute and debug: contributing.md
  - Background:
      - The method: method.md
      - Architecture: architecture.md
      - Performance: performance.md
  - Reference:
      - Commands and flags: reference/commands.md
      - Hooks: reference/hooks.md
      - Python API: reference/api.md
      - What is public: reference/public.md
      - The run folder: run-folder.md
