# How many users must train adversarially? The paper's first figure.
# With 0, no domain has an AT user, so the two curves of a method share that trial.
at_ratio: [0, 0.2, 0.5, 0.8, 1]
at_domains: [up-to-3, all]
# FedRob is left to the benchmark: it does not train against this attack, and costs the most.
method: [fedrbn, fatavg-dbn, fatbn, fatavg, fatprox]
