# Malicious users on Digits. The attacks' scales and the robust propagation were chosen on seeds 0 to 2.
seed: [3, 4, 5]
eval_every: 0
max_test: 800
grids:
  - malicious_ratio: 0.2
    poisoning: [none, label-flip, backdoor, model-replacement, sign-flip, alie, ipm, non-finite]
    aggregator: [mean, median, multi-krum]
  - &liars
    at_ratio: 0.4
    malicious_ratio: 0.25
    malicious_role: at
    poisoning: [none, bn-statistics, bn-mimic, bn-adaptive]
    propagation: [cosine, robust]
  - {<<: *liars, poisoning: bn-adaptive, poisoning_start: 20}
  - {<<: *liars, poisoning: none, method: fedrbn-own}
