"""Print the paper's Table 1, with its published figures under ours."""

from fedrbn_ray.cli.analysis import table_script

if __name__ == "__main__":
    table_script("ablation", __doc__)
