# Does it matter which domain can afford adversarial training? The paper's second figure.
at_ratio: 1
at_domains: each
method: [fedrbn, fatavg-dbn, fatbn, fatavg, fatprox]
