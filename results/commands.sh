#!/bin/bash
# The commands behind docs/results.md, from the repository's root. Each CSV here is a run's table.
# data/digits is a draw of four of FedBN's five domains, and is not distributed. data/pacs32 has all
# of PACS at 32×32, with an .npz for each domain. data/cifar10 has 10,000 training and 2,000 test images.
digits="--preset quick --data data/digits --rounds 40"
pacs="--preset quick --data data/pacs32 --image-size 32 --rounds 40"
cifar="--preset quick --data data/cifar10 --image-size 32 --max-train all --max-val 500 --users-per-domain 20 --rounds 40"

# Robustness at the cost of standard training
fedrbn tune --space results/variants.yaml $digits --out runs/variants-digits
fedrbn tune --space results/variants.yaml $pacs --out runs/variants-pacs32
fedrbn tune --space results/carry.yaml $digits --out runs/carry-digits
fedrbn tune --space results/carry.yaml $pacs --out runs/carry-pacs32
fedrbn tune --space results/carry-augmented.yaml $cifar --augment crop-flip --max-test all --out runs/carry-cifar10
for data in digits pacs32 cifar10; do
  fedrbn evaluate runs/carry-$data --attack autoattack --test-samples 25 --check-samples 0
done
python results/carry_table.py runs/carry-digits runs/carry-pacs32 runs/carry-cifar10 > results/carry.csv
fedrbn tune --space results/beyond.yaml $digits --out runs/beyond
for space in stress long; do  # The stress files hold the rows of both.
  fedrbn tune --space results/$space.yaml --preset quick --data data/pacs32 --image-size 32 --out runs/$space
  fedrbn evaluate runs/$space --attack pgd --steps 50 --test-samples 25
done

# Against other cheap methods
fedrbn tune --space results/ahead-choice.yaml $digits --max-test 10 --out runs/ahead-choice-digits
fedrbn tune --space results/ahead-choice.yaml $pacs --max-test 10 --out runs/ahead-choice-pacs32
fedrbn tune --space results/ahead.yaml --preset quick --data data/digits --out runs/ahead-digits
fedrbn tune --space results/ahead.yaml --preset quick --data data/pacs32 --image-size 32 --out runs/ahead-pacs32
for data in digits pacs32; do
  fedrbn report runs/ahead-$data --compare fatbn-carry fatbn --compare fatbn-carry fatbn-free
done

# Label skew
fedrbn tune --preset cifar10 --space results/cifar10.yaml --out runs/cifar10
fedrbn tune --preset cifar10 --space results/skew-choice.yaml --max-test 10 --out runs/skew-choice
fedrbn tune --preset cifar10 --space results/skew.yaml --out runs/skew
fedrbn report runs/skew --compare "calfat-carry at_ratio=0.2" "calfat at_ratio=1"

# The paper's claims
fedrbn tune --space lambda $digits --seeds 3 --out runs/lambda
fedrbn tune --space benchmark $digits --seeds 3 --out runs/benchmark --reuse runs/lambda
fedrbn tune --space ablation $digits --seeds 3 --out runs/ablation --reuse runs/benchmark
fedrbn tune --space results/control.yaml $digits --out runs/control
fedrbn tune --space temperature $digits --seeds 3 --out runs/temperature
for method in fedrbn fatbn; do
  fedrbn tune --space at_ratio --method $method $digits --seeds 3 --out runs/at_ratio-$method
done
fedrbn tune --space results/released.yaml $digits --seeds 3 --out runs/released
fedrbn tune --space results/newer.yaml $digits --seeds 3 --out runs/newer
fedrbn tune --space lambda --preset digits --lambda 0.5 --threat-model released --rounds 100 --eval-every 20 --out runs/paper
fedrbn tune --preset digits --space results/paper-20.yaml --out runs/paper-20
fedrbn tune --preset digits --space results/paper-long.yaml --out runs/paper-long
fedrbn evaluate runs/paper-long --attack autoattack --test-samples 125 --check-samples 0
python results/cost_figure.py

# Stronger attacks
worst="--space results/worst.yaml --evaluate autoattack"
fedrbn tune $worst --data data/digits --max-train 1115 --max-val 200 --max-test 125
fedrbn tune $worst --data data/pacs32 --max-train 1115 --max-val 200 --max-test 125 --users-per-domain 2
fedrbn tune $worst --data data/cifar10 --max-train 5000 --max-val 400 --max-test 500

# Unseen domains
fedrbn tune --space unseen $pacs --max-test all --seeds 3 --out runs/unseen
fedrbn report runs/unseen --compare fedrbn fatbn --compare fedrbn fatavg

# Malicious users
fedrbn tune --space results/poisoning.yaml --preset quick --data data/digits --out runs/malicious
fedrbn report runs/malicious --where at_ratio=0.2 --rows poisoning --columns aggregator --compare poisoning=alie poisoning=none
