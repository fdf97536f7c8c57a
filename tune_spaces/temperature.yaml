# How sharply should an ST user prefer the AT users that resemble it?
# That matters where some domains have no AT user of their own.
at_domains: up-to-3
grids:
  - method: fedrbn
    temperature: [0.001, 0.01, 0.1, 1]
  # The limit of a high temperature.
  - method: fedrbn
    weights: uniform
