# λ, the AT share and the temperature together, to see whether they interact.
method: fedrbn
at_domains: up-to-3
lambda: [0, 0.5, 1]
at_ratio: [0.2, 0.5, 1]
temperature: [0.001, 0.01, 0.1, 1]
