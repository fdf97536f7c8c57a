# Malicious users on Digits. The robust propagation was developed on seeds 0 to 2.
seed: [3, 4, 5]
eval_every: 0
max_test: 800
at_ratio: 0.4
malicious_ratio: 0.25
malicious_role: at
grids:
  - {poisoning: [none, bn-statistics, bn-mimic, bn-adaptive], propagation: [cosine, robust]}
  - {poisoning: bn-adaptive, poisoning_start: 20, propagation: [cosine, robust]}
  - {method: fedrbn-own}
  - at_ratio: 0.2
    malicious_ratio: 0.2
    malicious_role: any
    poisoning: [none, label-flip, backdoor, model-replacement, sign-flip, alie, ipm, non-finite]
    aggregator: [mean, median, multi-krum]
